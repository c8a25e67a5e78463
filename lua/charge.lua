#!lua flags=allow-oom
-- Books spend that was no turn. One that waited out an outage says when it `began`, and opens no window.
local settling = require("lib.settling")

local function charge(call, subject, split)
  return settling.book(call, subject, split, not call.request.began)
end

return function(call)
  return settling.once(call, charge)
end
