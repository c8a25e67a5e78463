-- Decides on a turn, whatever state its subjects are in. See admit.lua.
local books = require("lib.books")
local ceilings = require("lib.ceilings")
local holds = require("lib.holds")
local period = require("lib.period")
local readings = require("lib.readings")
local receipts = require("lib.receipts")
local rolling = require("lib.rolling")

local admission = {}

-- Returns whether the request fits every window, the dollars left, and 1 if they are a lower bound.
local function check(subjects, need, now)
  local fits, left, lower_bound = true, false, 0
  for _, subject in ipairs(subjects) do
    local held = subject.holds
    local own = held.own and not held.own.lapsed and held.own.usd or 0
    for _, window in ipairs(subject.windows) do
      local usd, tokens, messages, unknown = readings.spent(subject, window, now)
      fits = fits and ceilings.fit(window, usd + held.usd, tokens + held.tokens, messages, need)
      left = ceilings.left(window, usd + held.usd - own, left)
      if unknown > 0 and window.usd ~= nil then
        lower_bound = 1
      end
    end
  end
  return fits, left, lower_bound
end

-- Even a refused request opens a period that has debt to pay.
local function open_indebted(subject, now)
  for _, window in ipairs(subject.windows) do
    if window.carry and require("lib.debt").is_involved(select(5, period.spent(subject, window, now))) then
      period.enter(subject, window, now, 0)
    end
  end
end

local function take(plan, subject, request, now)
  -- Where no ceiling limits messages, this one is counted with the turn's spend, which saves a write.
  local message = subject.limits_messages and not request.no_message and 1 or nil
  for _, window in ipairs(subject.windows) do
    if window.kind ~= "rolling" then
      period.enter(subject, window, now, message or 0)
    end
  end
  if message and subject.width then
    rolling.add(subject, subject.width, { usd = 0, tokens = 0, messages = 1, unknown = 0 }, now, now)
    message = subject.log.head.messages
  elseif subject.width then
    rolling.widen(subject, subject.width)
  end
  holds.take(plan, subject, request, period.terms(subject), message, now)
end

function admission.admit(keys, plan, request, now)
  if not books.open(keys, plan, request, now) then
    return { "stale", now }
  end
  if receipts.status(keys[1], request, now) then
    return { "expired", now } -- aborted, settled, or too old to tell
  end
  books.sweep(plan, request.id, now)

  local subjects, need, owner = plan.subjects, ceilings.need(plan, request), request.id .. "+"
  local repeated = subjects[1].holds.own
  local busy = plan.home and plan.max_concurrent and subjects[1].holds.running >= plan.max_concurrent
  local fits, left, lower_bound = check(subjects, need, now)
  if (not fits or busy or request.refused or plan.blocked == 1) and not (repeated or request.unchecked) then
    for _, subject in ipairs(subjects) do
      open_indebted(subject, now)
    end
    local rows = readings.rows(subjects, need, true, now)
    return { "refused", now, books.close(plan, now, owner), rows, plan.blocked }
  end

  for _, subject in ipairs(repeated and {} or subjects) do
    take(plan, subject, request, now)
  end
  local events = books.close(plan, now, owner, true)
  return { "admitted", now, events, repeated and repeated.began or now, left, lower_bound }
end

return admission
