-- Books a turn or a charge, whatever state its subjects are in. See settle.lua.
local books = require("lib.books")
local ceilings = require("lib.ceilings")
local holds = require("lib.holds")
local journal = require("lib.journal")
local period = require("lib.period")
local readings = require("lib.readings")
local receipts = require("lib.receipts")
local spend = require("lib.spend")

local settling = {}

-- What would be remembered of a turn that held nothing here: a charge, or a turn during an outage.
local function stand_in(subject, request, now)
  for _, window in ipairs(subject.windows) do
    if window.kind ~= "rolling" and request.spend[1] and not request.began then
      period.enter(subject, window, now, 0)
    end
  end
  local began = math.min(request.began or now, now)
  -- A turn this old did have a hold, now forgotten, so its admission took the message.
  local message = request.message and subject.limits_messages
    and now - began >= require("lib.lapses").LATE_SETTLE
  return { began = began, periods = period.terms(subject), width = subject.width, message = message }
end

local function book(subject, request, now)
  local hold, entries = subject.holds.own, request.spend
  if hold then
    holds.delete(subject.holds, request.id, hold)
    if request.cancel then
      require("lib.refunds").undo(subject, hold, request, now)
    end
    entries = hold.billed and require("lib.lapses").beyond(entries, hold.billed) or entries
  end
  hold = hold or stand_in(subject, request, now)
  spend.book(subject, hold, entries, request.message and not hold.message and 1 or 0, now, now)
  if subject.journal then
    journal.add(subject.journal, entries, request.label or request.id, request.chat, now, now)
  end
end

function settling.settle(keys, plan, request, now)
  if not books.open(keys, plan, request, now, true) then
    return { "stale", now }
  end
  -- A hold that is still here proves that its turn has not settled, however late this call is.
  local status = receipts.status(keys[1], request, now)
  if plan.subjects[1].holds.own then
    status = nil
  elseif status == "expired" then
    return { "expired", now }
  end
  books.sweep(plan, request.id, now)

  if not status then
    for _, subject in ipairs(plan.subjects) do
      book(subject, request, now)
    end
    receipts.add(keys[1], request, now, plan.dedupe)
  end
  local rows = not request.quiet and readings.rows(plan.subjects, ceilings.need(plan), false, now)
  return { "ok", now, books.close(plan, now, request.id, request.spend[1]), rows, plan.blocked }
end

return settling
