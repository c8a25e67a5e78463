-- What each window has spent, as the rows of a reply.
local ceilings = require("lib.ceilings")
local period = require("lib.period")
local rolling = require("lib.rolling")

local readings = {}

-- Returns usd, tokens, messages, charges of unknown cost, and the period if the window has one.
function readings.spent(subject, window, now)
  if window.kind == "rolling" then
    return rolling.spent(subject, window, now)
  end
  return period.spent(subject, window, now)
end

-- See Row in policy/readings.py. `false` arrives as nil.
local function row_of(subject, window, need, count_holds, now)
  local usd, tokens, messages, unknown, state = readings.spent(subject, window, now)
  local held = subject.holds
  local row = {
    usd, tokens, messages, unknown, held.usd, held.tokens,
    not state and now - window.width or state.starts or false, state and state.ends or false,
    window.usd or false, window.tokens or false, window.messages or false,
    window.carry and state.carried_usd or 0, window.carry and state.carried_tokens or 0,
  }
  local held_usd, held_tokens = count_holds and held.usd or 0, count_holds and held.tokens or 0
  if not ceilings.fit(window, usd + held_usd, tokens + held_tokens, messages, need) then
    row[14], row[15], row[16], row[17] = require("lib.waits").judge(
      subject, window, state, { usd, tokens, messages }, { held_usd, held_tokens, 0 }, need, now)
  end
  return row
end

function readings.rows(subjects, need, count_holds, now)
  local rows = {}
  for _, subject in ipairs(subjects) do
    for _, window in ipairs(subject.windows) do
      rows[#rows + 1] = row_of(subject, window, need, count_holds, now)
    end
  end
  return rows
end

return readings
