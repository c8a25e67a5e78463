-- A user's journal: a list of JSON entries, newest first.
local server = require("lib.server")

local journal = {}

local PRUNE = 20
local MOST_CUT = 1000
local call = redis.call

function journal.load(key, plan)
  local oldest = server.read("LINDEX", key, "-1")
  return {
    key = key, span = plan.journal_for, most = plan.journal_max, is_new = not oldest,
    oldest = oldest and cjson.decode(oldest).at,
  }
end

local function prune(self, size, now)
  if self.most and size > self.most then
    call("LTRIM", self.key, "0", server.text(math.max(self.most, size - MOST_CUT) - 1))
    self.oldest = cjson.decode(call("LINDEX", self.key, "-1")).at
  end
  for _ = 1, PRUNE do
    if not (self.span and self.oldest and self.oldest <= now - self.span) then
      break
    end
    call("RPOP", self.key)
    local oldest = call("LINDEX", self.key, "-1")
    self.oldest, self.is_new = oldest and cjson.decode(oldest).at, not oldest
  end
end

function journal.add(self, entries, id, chat, at, now)
  local size
  for _, entry in ipairs(entries) do
    entry.at, entry.id, entry.chat = at, id, chat
    size = call("LPUSH", self.key, cjson.encode(entry))
  end
  if size then
    server.keep(self.key, self.span, self.is_new)
    self.is_new = false
    prune(self, size, now)
  end
end

return journal
