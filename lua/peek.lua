#!lua flags=no-writes
-- Reads every window of a server that takes no writes. Lapsed holds still show as held.
local readings = require("lib.readings")
local subjects = require("lib.subjects")

local USES = { read_only = true }

return function(call)
  subjects.open(call, USES)
  return { "ok", false, readings.of(call) }
end
