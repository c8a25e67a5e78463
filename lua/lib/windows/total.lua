-- A total has one period, which never ends.
local period = require("lib.period")

local total = {}

function total.covers()
  return true
end

function total.wait()
  return math.huge, 0
end

function total.of_shape()
  return {}
end

return period.kind(total)
