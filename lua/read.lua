#!lua flags=allow-oom
-- Reads every window. It writes only to book holds whose leases have lapsed.
local readings = require("lib.readings")
local subjects = require("lib.subjects")

local USES = {}

return function(call)
  subjects.open(call, USES)
  subjects.sweep(call)
  if call.unswept then
    return { "unswept", call.unswept }
  end
  return { "ok", subjects.close(call, call.has_lapses and call.request.id), readings.of(call) }
end
