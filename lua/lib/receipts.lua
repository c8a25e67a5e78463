-- Ids of writes that have been applied, in a sorted set scored by when each may be forgotten.
local server = require("lib.server")

local receipts = {}

local PRUNE = 200
local call, text = redis.call, server.text

-- "done" if the write was applied. "expired" if it is too late to tell. Otherwise nil.
function receipts.status(key, request, now)
  local expires = server.read("ZSCORE", key, request.receipt or request.id)
  local late = now >= request.deadline
  if expires and (late or expires + 0 > now) then
    return "done"
  end
  return late and "expired" or nil
end

function receipts.add(key, request, now, span)
  local expires = now + span > request.deadline and now + span or request.deadline
  call("ZADD", key, text(expires), request.receipt or request.id)
  local life = text(expires - now + server.SLACK)
  if call("PEXPIRE", key, life, "GT") == 0 then
    call("PEXPIRE", key, life, "NX")
  end
  local old = call("ZCOUNT", key, "-inf", text(now))
  if old > 0 then
    call("ZREMRANGEBYRANK", key, "0", text(math.min(old, PRUNE) - 1))
  end
end

return receipts
