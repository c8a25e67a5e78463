-- What every script needs from Redis: the time, checked reads and key expiry.
local server = {}

local call, pcall_redis, format = redis.call, redis.pcall, string.format

-- Expiry is decided from stored times. A TTL only reclaims memory, so it runs this much later.
server.SLACK = 86400000

-- Redis formats a Lua number as a float, which is slow and keeps too few digits in places.
local function text(number)
  return format("%d", number)
end
server.text = text

function server.now(request)
  if request.now then
    return request.now
  end
  local time = call("TIME")
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

-- Stops the script. Only call it before the first write: Redis does not roll back.
function server.refuse(key, why)
  error("<<" .. key .. " " .. why .. ">>", 0)
end

-- The first read of a key, which proves that later writes to it cannot fail.
function server.read(command, key, ...)
  local reply = pcall_redis(command, key, ...)
  if type(reply) == "table" and reply.err then
    server.refuse(key, "cannot be read as part of a ledger: " .. reply.err)
  end
  return reply
end

-- Keeps a key for at least `span` ms, or for good if that is nil. Never shortens its life.
function server.keep(key, span, is_new)
  if not span then
    call("PERSIST", key)
  elseif is_new then
    call("PEXPIRE", key, text(span + server.SLACK))
  else
    call("PEXPIRE", key, text(span + server.SLACK), "GT")
  end
end

return server
