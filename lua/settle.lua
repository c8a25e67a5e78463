#!lua flags=allow-oom
-- Ends a turn: frees its hold, and books what it spent.
local settling = require("lib.settling")

return function(call)
  return settling.once(call, settling.book)
end
