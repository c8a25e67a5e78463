-- A subject's open turns.
--
-- The `holds` hash has one JSON record per turn, under "turn:<id>", and their sums: usd, tokens,
-- running (concurrency slots) and records. The `leases` sorted set says when each is next due.
-- Most subjects only ever have one turn open, and then the field `lease`, "<due> <id>", does instead.
-- A lapsed record holds nothing, but stays a while so that a late settle knows what was billed.
local server = require("lib.server")

local holds = {}

local BATCH = "20" -- lapsed holds that one script books for one subject
local SHORTEST_LIFE = 90 * 86400000 -- of a key that has records
holds.SHORTEST_LIFE = SHORTEST_LIFE
local call, read, text = redis.call, server.read, server.text

-- Returns the holds, with the record of turn `id` in `own`, and any lapsed leases: { id, time, ... }.
function holds.load(key, leases_key, id, now)
  local fields = read("HMGET", key, "records", "usd", "tokens", "running", "lease", "turn:" .. id)
  if not fields[1] then
    return { key = key, leases_key = leases_key, records = 0, usd = 0, tokens = 0, running = 0 }
  end
  local self = {
    key = key, leases_key = leases_key, own = fields[6] and cjson.decode(fields[6]), lease = fields[5],
    records = fields[1] + 0, usd = fields[2] + 0, tokens = fields[3] + 0, running = fields[4] + 0,
  }
  if self.lease and self.own then
    return self
  end
  local due = read("ZRANGEBYSCORE", leases_key, "-inf", text(now), "WITHSCORES", "LIMIT", "0", BATCH)
  if self.lease then
    local ends, holder = string.match(self.lease, "(%d+) (.*)")
    due = ends + 0 <= now and { holder, ends } or due
  end
  return self, due[1] and due
end

local function count(self, hold, sign)
  self.records = self.records + sign
  if not hold.lapsed then
    self.usd, self.tokens = self.usd + sign * hold.usd, self.tokens + sign * (hold.tokens or 0)
    self.running = self.running + (hold.slot and sign or 0)
  end
end

local function save(self, ...)
  call("HSET", self.key, "records", text(self.records), "usd", text(self.usd), "tokens", text(self.tokens),
    "running", text(self.running), ...)
end

-- Stops counting a record that is about to be changed and `put` again.
function holds.release(self, hold)
  count(self, hold, -1)
  self.is_old = true
end

-- Stores a record, due at `due`. The keys stay for `span` ms, or for good if that is nil.
function holds.put(self, id, hold, due, span)
  local is_new = self.records == 0 and not self.is_old
  count(self, hold, 1)
  if is_new or (self.lease and self.records == 1) then
    self.lease = string.format("%d %s", due, id)
    save(self, "turn:" .. id, cjson.encode(hold), "lease", self.lease)
    server.keep(self.key, span, true)
    return
  end
  save(self, "turn:" .. id, cjson.encode(hold))
  call("ZADD", self.leases_key, text(due), id)
  server.keep(self.key, span)
  if self.lease then
    call("ZADD", self.leases_key, string.match(self.lease, "(%d+) (.*)"))
    call("HDEL", self.key, "lease")
    local life = call("PTTL", self.key)
    server.keep(self.leases_key, life >= 0 and life, true)
    self.lease = nil
  else
    server.keep(self.leases_key, span)
  end
end

-- Stores a live hold. It must last as long as anything could show its spend.
function holds.lease(plan, subject, id, hold, now)
  local lasting = hold.spend and (subject.lasting or not plan.journal_for)
  local span = plan.lease + math.max(subject.span, plan.journal_for or 0, SHORTEST_LIFE)
  holds.put(subject.holds, id, hold, now + plan.lease, not lasting and span or nil)
end

-- `message` is set if the admission took one: to its running number, where there is a log.
function holds.take(plan, subject, request, periods, message, now)
  holds.lease(plan, subject, request.id, {
    began = now, periods = periods, width = subject.width, message = message, chat = request.chat,
    usd = request.usd, tokens = request.tokens, spend = request.spend, slot = not request.unchecked or nil,
  }, now)
end

-- `hold` is nil for a lease whose record has gone.
function holds.delete(self, id, hold)
  if hold then
    count(self, hold, -1)
  end
  if self.records > 0 then
    call("HDEL", self.key, "turn:" .. id)
    call("ZREM", self.leases_key, id)
    save(self)
  elseif self.lease then -- the leases key was neither used nor checked
    call("DEL", self.key)
    self.is_old, self.lease = nil, nil
  else
    call("DEL", self.key, self.leases_key)
    self.is_old = nil
  end
end

return holds
