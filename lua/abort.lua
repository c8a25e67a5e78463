#!lua flags=allow-oom
-- Undoes an admission that failed, as if it had never come. Its receipt bars one that is still on its way.
local refunds = require("lib.holds.refunds")
local settling = require("lib.settling")
local thresholds = require("lib.thresholds")

local function abort(call, subject)
  local hold = subject.own
  if hold then
    refunds.message(subject, hold, call.now)
    if hold.billed then
      refunds.estimate(call, subject, hold)
    end
    thresholds.forget(call, subject, call.request.id .. "+")
    refunds.uses(subject, hold)
  end
end

return function(call)
  return settling.once(call, abort)
end
