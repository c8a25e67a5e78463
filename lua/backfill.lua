#!lua flags=allow-oom
-- Books a charge from the past, to the windows that still cover it.
local backfill = require("lib.backfill")
local settling = require("lib.settling")

return function(call)
  return settling.once(call, backfill, true)
end
