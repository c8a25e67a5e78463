#!lua flags=no-writes
-- Reads a subject's settings.
local counters = require("lib.counters")

return function(call)
  local key = call.keys[call.base + call.plan.settings]
  counters.load(call.keys[call.base + call.plan.hash]) -- refuses a newer format
  counters.load(key, true)
  return { "ok", redis.call("HGETALL", key) }
end
