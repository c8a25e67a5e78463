-- What every script needs from Redis: the time, checked reads and key expiry.
local server = {}

local call, pcall_redis, format = redis.call, redis.pcall, string.format

-- Expiry is decided from stored times. A TTL only reclaims memory, so it runs this much later.
local SLACK = 86400000
server.SLACK = SLACK
server.RENEWAL = SLACK / 2 -- so a TTL need not be renewed more often than this
server.FORMAT = 1

-- Redis formats a Lua number as a float, which is slow and keeps too few digits in places.
local function text(number)
  return number == 0 and "0" or number == 1 and "1" or format("%d", number)
end
server.text = text

function server.now(request)
  if request.now then
    return request.now
  end
  local time = call("TIME")
  local micros = time[2] + 0
  return time[1] * 1000 + (micros - micros % 1000) / 1000
end

-- Stops the script. Only call it before the first write: Redis does not roll back.
function server.refuse(key, why)
  error("<<" .. key .. " " .. why .. ">>", 0)
end

-- The first read of a key, which proves that later writes to it cannot fail. Not for integer replies.
function server.read(command, key, ...)
  local reply = pcall_redis(command, key, ...)
  if reply and reply.err then
    server.refuse(key, "cannot be read as part of a ledger: " .. tostring(reply.err))
  end
  return reply
end

-- Keeps a key for `span` ms, or for good if that is nil. Unless it `is_new`, never shortens its life.
function server.keep(key, span, is_new)
  if not span then
    call("PERSIST", key)
  elseif is_new then
    call("PEXPIRE", key, format("%d", span + SLACK))
  else
    call("PEXPIRE", key, format("%d", span + SLACK), "GT")
  end
end

return server
