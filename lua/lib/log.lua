-- The rolling log: a sorted set of slots "time:usd:tokens:messages:unknown", scored by time.
-- A slot holds the running totals up to its time, so any span is the difference of two slots.
local server = require("lib.server")

local log = {}

local EXACT_SLOTS = 25000
local SWEEP = 32 -- slots examined by one thinning step
local TRIM = 500 -- slots deleted by one trimming step
local call, format, match, text = redis.call, string.format, string.match, server.text

local ORIGIN = { at = -math.huge, usd = 0, tokens = 0, messages = 0, unknown = 0 }

local function parse(member)
  if not member then
    return ORIGIN
  end
  local at, usd, tokens, messages, unknown = match(member, "^(.-):(.-):(.-):(.-):(.*)")
  return {
    at = at + 0, usd = usd + 0, tokens = tokens + 0, messages = messages + 0, unknown = unknown + 0,
    member = member,
  }
end

local function plus(slot, at, amounts)
  local usd, tokens = slot.usd + amounts.usd, slot.tokens + amounts.tokens
  local messages, unknown = slot.messages + amounts.messages, slot.unknown + amounts.unknown
  return {
    at = at, usd = usd, tokens = tokens, messages = messages, unknown = unknown,
    member = format("%d:%d:%d:%d:%d", at, usd, tokens, messages, unknown),
  }
end

function log.load(key)
  return { key = key, head = parse(server.read("ZRANGE", key, "-1", "-1")[1]) }
end

function log.is_empty(self)
  return self.head == ORIGIN
end

-- The last slot at or before `time`: the running totals as they stood then.
function log.upto(self, time)
  if time >= self.head.at then
    return self.head
  end
  return parse(call("ZREVRANGEBYSCORE", self.key, text(time), "-inf", "LIMIT", "0", "1")[1])
end

-- The first slot after `time`, if any.
function log.after(self, time)
  local member = call("ZRANGEBYSCORE", self.key, "(" .. text(time), "+inf", "LIMIT", "0", "1")[1]
  return member and parse(member)
end

-- The first slot that satisfies `test`, which must hold for the head and never turn false again.
function log.search(self, test)
  local low, high, found = 0, call("ZCARD", self.key) - 1, self.head
  while low < high do
    local middle = math.floor((low + high) / 2)
    local slot = parse(call("ZRANGE", self.key, text(middle), text(middle))[1])
    if test(slot) then
      high, found = middle, slot
    else
      low = middle + 1
    end
  end
  return found
end

-- Adds `amounts` to every slot from `time` on.
function log.adjust(self, time, amounts)
  if amounts.usd == 0 and amounts.tokens == 0 and amounts.messages == 0 and amounts.unknown == 0 then
    return
  end
  for _, member in ipairs(call("ZRANGEBYSCORE", self.key, text(time), "+inf")) do
    local slot = parse(member)
    self.head = plus(slot, slot.at, amounts)
    call("ZADD", self.key, text(slot.at), self.head.member)
    call("ZREM", self.key, member)
  end
end

function log.add(self, time, amounts)
  local previous = log.upto(self, time)
  local slot = plus(previous, time, amounts)
  if slot.member ~= previous.member then
    call("ZADD", self.key, text(time), slot.member)
    if previous.at == time then
      call("ZREM", self.key, previous.member)
    end
  end
  if time >= self.head.at then
    self.head = slot
  else
    log.adjust(self, time + 1, amounts)
  end
end

-- Deletes some slots at or before `time`. The last of them stays, as the base of the sums.
function log.trim(self, time)
  local old = call("ZCOUNT", self.key, "-inf", text(time))
  if old > 1 then
    call("ZREMRANGEBYRANK", self.key, "0", text(math.min(old - 1, TRIM) - 1))
  end
end

-- Deletes all slots up to `base`, and dates their totals `time`, so that a slot can go after that.
function log.rebase(self, base, time)
  local moved = plus(base, time, ORIGIN)
  call("ZREMRANGEBYSCORE", self.key, "-inf", text(base.at))
  call("ZADD", self.key, text(time), moved.member)
  if self.head.at == base.at then
    self.head = moved
  end
end

-- Bounds a long log. Deleting a slot moves its charges to the next, so they age out later: by
-- less than 1/1000 of their age. Returns the rank at which to go on, or nil while the log is exact.
function log.thin(self, rank)
  local size = call("ZCARD", self.key)
  if size <= EXACT_SLOTS then
    return nil
  end
  if not rank or rank + 3 > size then
    rank = 0
  end
  local members = call("ZRANGE", self.key, text(rank), text(rank + SWEEP + 1))
  local kept = match(members[1], "^[^:]*") + 0
  for i = 2, #members - 1 do
    local following = match(members[i + 1], "^[^:]*") + 0
    if (following - kept) * 1000 < self.head.at - following then
      call("ZREM", self.key, members[i])
    else
      kept, rank = match(members[i], "^[^:]*") + 0, rank + 1
    end
  end
  return rank
end

return log
