-- A user's journal: a list of JSON entries, newest first.
local server = require("lib.server")

local journal = {}

local PRUNE = 20
local MOST_CUT = 1000
local call = redis.call

-- The time of the oldest entry. Quotes in text are escaped, so no text can match this.
local function oldest(key)
  local entry = server.read("LINDEX", key, "-1")
  return entry and string.match(entry, '"at":(%d+)') + 0
end

-- Returns usd, tokens, and 1 if any cost is unknown.
function journal.sum(entries)
  local usd, tokens, unknown = 0, 0, 0
  for i = 1, #entries do
    local entry = entries[i]
    usd, tokens, unknown = usd + entry.usd, tokens + entry.tokens, entry.cost_unknown and 1 or unknown
  end
  return usd, tokens, unknown
end

function journal.load(key, plan)
  return { key = key, span = plan.journal_for, most = plan.journal_max, oldest = oldest(key) }
end

function journal.add(self, entries, id, chat, at, now)
  local key, size = self.key, nil
  for i = 1, #entries do
    local entry = entries[i]
    entry.at, entry.id, entry.chat = at, id, chat
    size = call("LPUSH", key, cjson.encode(entry))
  end
  if not size then
    return
  end
  server.keep(key, self.span, size == #entries)
  if self.most and size > self.most then
    call("LTRIM", key, "0", server.text(math.max(self.most, size - MOST_CUT) - 1))
    self.oldest = oldest(key)
  end
  for _ = 1, PRUNE do
    if not (self.span and self.oldest and self.oldest <= now - self.span) then
      break
    end
    call("RPOP", key)
    self.oldest = oldest(key)
  end
end

return journal
