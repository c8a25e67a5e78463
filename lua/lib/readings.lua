-- What each window has spent, and whether a request fits in it.
local period = require("lib.period")
local rolling = require("lib.rolling")

local readings = {}

local UNITS = { "usd", "tokens", "messages" }
local NEVER = math.huge
local NOTHING = {}

-- Why a request does not fit, gravest first.
local EXHAUSTED, TOO_LITTLE, HELD = 1, 2, 3

function readings.spent(subject, window, now)
  return (window.kind == "rolling" and rolling or period).spent(subject, window, now)
end

-- What must be left of each unit. Without a request, what any new turn would need.
function readings.need(plan, request)
  return {
    usd = math.max(request.usd or 0, plan.min_remaining or 0, 1),
    tokens = math.max(request.tokens or 0, 1),
    messages = not request.no_message and 1 or nil,
  }
end

local function wait_for(subject, window, spent, unit, allowed, now)
  if allowed < 0 then
    return NEVER, 0
  elseif window.kind == "rolling" then
    return rolling.wait(subject, window, unit, allowed, now), 0
  end
  local wait, more = period.wait(window, spent, unit, allowed, now)
  return wait or NEVER, more or 0
end

-- Nil if `need` fits. Else the reason, the unit with the longest wait, and that wait.
function readings.judge(subject, window, spent, need, held, now)
  if window.shadow then
    return nil
  end
  local reason, worst, longest, periods
  for index = 1, 3 do
    local unit = UNITS[index]
    local limit = window[unit]
    if limit and need[unit] and spent[unit] + (held[unit] or 0) > limit - need[unit] then
      local why, wait, more = HELD, 0, 0
      if spent[unit] > limit - need[unit] then
        why = spent[unit] >= limit and EXHAUSTED or TOO_LITTLE
        wait, more = wait_for(subject, window, spent, unit, limit - need[unit], now)
      end
      if not reason or wait > longest or (wait == longest and more > periods) then
        worst, longest, periods = index, wait, more
      end
      reason = math.min(reason or why, why)
    end
  end
  return reason, worst, longest, periods
end

-- The rows of a reply, one per window. `false` arrives as nil, and a wait of nil never ends.
function readings.rows(subjects, need, count_holds, now)
  local rows = {}
  for _, subject in ipairs(subjects) do
    local held = subject.holds
    local in_the_way = count_holds and held or NOTHING
    for _, window in ipairs(subject.windows) do
      local spent = window.spent or readings.spent(subject, window, now)
      window.spent = spent
      local reason, unit, wait, more = readings.judge(subject, window, spent, need, in_the_way, now)
      rows[#rows + 1] = {
        spent.usd, spent.tokens, spent.messages, spent.unknown, held.usd, held.tokens,
        spent.carried_usd or 0, spent.carried_tokens or 0, spent.starts or false, spent.ends or false,
        window.usd or false, window.tokens or false, window.messages or false,
        reason or false, unit or false, wait ~= NEVER and wait or false, more or 0,
      }
    end
  end
  return rows
end

return readings
