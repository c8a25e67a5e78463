#!lua flags=allow-oom
-- Detaches a turn again after a resume that failed part of the way. Its receipt bars that resume for good.
local receipts = require("lib.receipts")
local subjects = require("lib.subjects")
local taking = require("lib.holds.taking")

local USES = {}

return function(call)
  subjects.open(call, USES)
  receipts.status(call)
  for _, subject in ipairs(call.subjects) do
    local hold = subject.own
    if hold and hold.resumed and hold.resumed.by == call.request.receipt then
      local detached, usd, tokens = hold.resumed.from, taking.covered(hold)
      if hold.resumed.afresh then
        require("lib.holds.refunds").uses(subject, hold)
      end
      hold.detached, hold.resumed = detached, nil
      taking.hold(call, subject, hold, usd, tokens, math.max(0, detached and detached.ends - call.now or 0))
    end
  end
  receipts.add(call)
  return { "ok", false, false, 0, false }
end
