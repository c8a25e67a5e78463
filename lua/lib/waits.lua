-- Why a request does not fit a window, and how long until it does.
local log = require("lib.log")
local rolling = require("lib.rolling")
local server = require("lib.server")

local waits = {}

local UNITS = { "usd", "tokens", "messages" }
local NEVER = math.huge

-- Gravest first.
local EXHAUSTED, TOO_LITTLE, HELD = 1, 2, 3

-- A binary search for the first slot after which at most `allowed` was spent.
local function rolling_wait(subject, window, unit, allowed, now)
  local key, head = subject.log.key, subject.log.head
  local low, high, found = 0, redis.call("ZCARD", key) - 1, head
  while low < high do
    local middle = math.floor((low + high) / 2)
    local rank = server.text(middle)
    local slot = log.parse(redis.call("ZRANGE", key, rank, rank)[1])
    local after = unit == "messages" and rolling.messages_after(subject, slot.messages)
      or head[unit] - slot[unit]
    if after <= allowed then
      high, found = middle, slot
    else
      low = middle + 1
    end
  end
  return found.at + window.width - now
end

-- Milliseconds until at most `allowed` of `unit` counts, and whole calendar periods after that.
local function wait_for(subject, window, state, unit, allowed, now)
  if allowed < 0 or window.kind == "total" then
    return NEVER, 0
  elseif window.kind == "rolling" then
    return rolling_wait(subject, window, unit, allowed, now), 0
  end
  local more = 0
  if window.kind == "calendar" and window.carry and unit ~= "messages" then
    local unpaid = require("lib.debt").unpaid(state, unit, window[unit])
    more = math.max(0, math.ceil((unpaid - allowed) / window[unit]))
  end
  return (state.ends or now + window.width) - now, more
end

-- Returns the reason, the unit with the longest wait, that wait (false if it never ends), and
-- the periods after it. `spent` and `held` are lists in the order of UNITS.
function waits.judge(subject, window, state, spent, held, need, now)
  local reason, worst, longest, periods
  for index, unit in ipairs(UNITS) do
    local allowed = window[unit] and need[unit] and window[unit] - need[unit]
    if allowed and spent[index] + held[index] > allowed then
      local why, wait, more = HELD, 0, 0
      if spent[index] > allowed then
        why = spent[index] >= window[unit] and EXHAUSTED or TOO_LITTLE
        wait, more = wait_for(subject, window, state, unit, allowed, now)
      end
      if not reason or wait > longest or (wait == longest and more > periods) then
        worst, longest, periods = index, wait, more
      end
      reason = math.min(reason or why, why)
    end
  end
  return reason, worst, longest ~= NEVER and longest, periods
end

return waits
