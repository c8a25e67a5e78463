-- Changes to a rolling log before its newest slot.
local log = require("lib.log")
local server = require("lib.server")

local backdating = {}

local NOTHING = { usd = 0, tokens = 0, messages = 0, unknown = 0 }
local call, text = redis.call, server.text

-- Adds `amounts` to every slot from `time` on.
function backdating.adjust(self, time, amounts)
  if amounts.usd == 0 and amounts.tokens == 0 and amounts.messages == 0 and amounts.unknown == 0 then
    return
  end
  self.asked = nil
  for _, member in ipairs(call("ZRANGEBYSCORE", self.key, text(time), "+inf")) do
    local slot = log.parse(member)
    server.work = server.work + 0.1
    self.head = log.plus(slot, slot.at, amounts)
    call("ZADD", self.key, text(slot.at), self.head.member)
    call("ZREM", self.key, member)
  end
end

-- Deletes all slots up to `base`, and dates their totals `time`, so that a slot can go after that.
function backdating.rebase(self, base, time)
  local moved = log.plus(base, time, NOTHING)
  self.asked = nil
  call("ZREMRANGEBYSCORE", self.key, "-inf", text(base.at))
  call("ZADD", self.key, text(time), moved.member)
  if self.head.at == base.at then
    self.head = moved
  end
end

return backdating
