#!lua flags=no-writes
-- Says what is in a new turn's way, on a server that takes no writes. Lapsed holds still count.
local admission = require("lib.admission")
local subjects = require("lib.subjects")

local USES = { read_only = true }

local function takes_message()
  return true
end

return function(call)
  subjects.open(call, USES)
  return require("lib.admission.refusing").answer(call, admission.decide(call, takes_message, true))
end
