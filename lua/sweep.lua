#!lua flags=allow-oom
-- Books a batch of each subject's lapsed holds. The client sends many of these when there are many.
local subjects = require("lib.subjects")

local USES = {}

return function(call)
  subjects.open(call, USES)
  subjects.sweep(call)
  return { "ok" }
end
