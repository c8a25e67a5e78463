-- Windows that another replica has and this one lacks. Their counters' name tells their shape.
local foreign = {}

local MILLISECONDS = { ms = 1, s = 1000, m = 60000, h = 3600000, d = 86400000 }

function foreign.window(name)
  local count, unit = string.match(name, "/first_use%-(%d+)(%l+)$")
  if count then
    return { name = name, kind = "first_use", width = count * MILLISECONDS[unit] }
  end
  return { name = name, kind = string.find(name, "^[^/]*/total$") and "total" or "calendar" }
end

return foreign
