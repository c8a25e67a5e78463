#!lua flags=allow-oom
-- Changes a user's settings, if asked to, and reads them.
--
-- KEYS: the user's receipts, hash and settings
-- ARGV[1]: { dedupe }
-- ARGV[2]: { id, deadline, now?, changes? = { { group, field, value or false } } }
-- Returns { "ok", now, { field, value, ... } } or { "expired", now }
local counters = require("lib.counters")
local decode = require("lib.msgpack")
local receipts = require("lib.receipts")
local server = require("lib.server")

local plan, request = decode(ARGV[1]), decode(ARGV[2])
local now = server.now(request)

counters.load(KEYS[2]) -- refuses a newer format
local settings = counters.load(KEYS[3])
local status = request.changes and receipts.status(KEYS[1], request, now)
if status == "expired" then
  return { status, now }
end

if request.changes and not status then
  for _, change in ipairs(request.changes) do
    counters.edit(settings, change[1])[change[2]] = change[3] or nil
  end
  counters.save(settings)
  if redis.call("HLEN", KEYS[3]) == 1 then -- only the format is left
    redis.call("DEL", KEYS[3])
  end
  receipts.add(KEYS[1], request, now, plan.dedupe)
end
return { "ok", now, redis.call("HGETALL", KEYS[3]) }
