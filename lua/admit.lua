#!lua
-- Admits a turn to every window of every subject, or to none.
local admission = require("lib.admission")
local receipts = require("lib.receipts")
local subjects = require("lib.subjects")
local taking = require("lib.holds.taking")
local windows = require("lib.windows")

local USES = {}

local function takes_message(call)
  return not call.request.no_message
end

-- Even a refused request opens a period that has debt to pay.
local function open_indebted(call)
  for _, subject in ipairs(call.subjects) do
    for _, window in ipairs(subject.windows) do
      local kind = windows.kinds[window.kind]
      local state = window.carry and select(5, kind.spent(subject, window, call.now))
      if state and require("lib.debt").is_involved(state) then
        kind.enter(subject, window, call.now, 0)
      end
    end
  end
end

local function take(call, cap)
  local request, list = call.request, call.subjects
  for i = 1, #list do
    local subject = list[i]
    local hold = taking.enter(call, subject, takes_message(call))
    hold.slot, hold.spend, hold.cap = not request.unchecked or nil, request.spend, cap
    taking.hold(call, subject, hold, admission.amounts(call, subject, cap))
  end
end

return function(call)
  local request = call.request
  subjects.open(call, USES)
  local status = receipts.status(call)
  if status then
    return { status == "done" and "closed" or status } -- aborted or settled
  end
  subjects.sweep(call, request.id)

  local verdict, repeated = admission.decide(call, takes_message, true), call.subjects[1].own
  local owner = call.plan.thresholds and request.id .. "+"
  if not repeated then
    local unswept = admission.unswept(call, verdict)
    if unswept or request.dry_run then
      return unswept or admission.refusal(call, verdict)
    elseif request.refused or not verdict.fits then
      open_indebted(call)
      return admission.refusal(call, verdict, owner)
    end
    take(call, verdict.cap)
  end
  local began, cap = repeated and repeated.began or call.now, repeated and repeated.cap or verdict.cap
  return { "admitted", subjects.close(call, owner), began, verdict.left, verdict.lower_bound, cap or false }
end
