-- A subject's open turns.
--
-- The `holds` hash has one JSON record per turn, under "turn:<id>", and their sums: usd, tokens,
-- running (concurrency slots) and records. The `leases` sorted set says when each is next due.
-- A lapsed record holds nothing, but stays a while so that a late settle knows what was billed.
local server = require("lib.server")

local holds = {}

local BATCH = "40" -- lapsed holds that one script books for one subject
local call, text = redis.call, server.text

function holds.load(key, leases_key, id, now)
  local fields = server.read("HMGET", key, "usd", "tokens", "running", "records", "turn:" .. id)
  local self = {
    key = key, leases_key = leases_key, is_new = not fields[4],
    usd = 0, tokens = 0, running = 0, records = 0,
    own = fields[5] and cjson.decode(fields[5]),
    due = server.read("ZRANGEBYSCORE", leases_key, "-inf", text(now), "WITHSCORES", "LIMIT", "0", BATCH),
  }
  if fields[4] then
    self.usd, self.tokens = fields[1] + 0, fields[2] + 0
    self.running, self.records = fields[3] + 0, fields[4] + 0
  end
  return self
end

function holds.get(self, id)
  local record = call("HGET", self.key, "turn:" .. id)
  return record and cjson.decode(record)
end

local function count(self, hold, sign)
  self.records, self.changed = self.records + sign, true
  if not hold.lapsed then
    self.usd, self.tokens = self.usd + sign * (hold.usd or 0), self.tokens + sign * (hold.tokens or 0)
    self.running = self.running + (hold.slot and sign or 0)
  end
end

-- Stops counting a record. `put` or `delete` must follow.
function holds.release(self, hold)
  count(self, hold, -1)
end

local function save(self, ...)
  call("HSET", self.key, "usd", text(self.usd), "tokens", text(self.tokens),
    "running", text(self.running), "records", text(self.records), ...)
  self.changed = false
end

-- Stores a record, due at `due`. The keys stay for `span` ms, or for good if that is nil.
function holds.put(self, id, hold, due, span)
  count(self, hold, 1)
  save(self, "turn:" .. id, cjson.encode(hold))
  call("ZADD", self.leases_key, text(due), id)
  server.keep(self.key, span, self.is_new)
  server.keep(self.leases_key, span, self.is_new)
  self.is_new = false
end

function holds.delete(self, id)
  if self.records <= 0 then
    call("DEL", self.key, self.leases_key)
    self.is_new, self.changed = true, false
  else
    call("HDEL", self.key, "turn:" .. id)
    call("ZREM", self.leases_key, id)
  end
end

function holds.save(self)
  if self.changed then
    save(self)
  end
end

return holds
