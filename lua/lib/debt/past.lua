-- Closed periods: the debt that each hands to the next, and what a turn that settles late adds to that.
local debt = require("lib.debt")

local past = {}

local UNITS, arrive, overrun, positive, max = debt.UNITS, debt.arrive, debt.overrun, debt.positive, math.max

-- A closed period is these counters, with "-" for one that is absent. `idle` periods followed it.
local CLOSED = {
  "ends", "idle",
  "usd", "carried_usd", "owed_usd", "limit_usd", "tokens", "carried_tokens", "owed_tokens", "limit_tokens",
}

local function read_past(state)
  local periods = {}
  for row in string.gmatch(state.past or "", "[^,]+") do
    local closed, i = {}, 0
    for number in string.gmatch(row, "%S+") do
      i = i + 1
      closed[CLOSED[i]] = tonumber(number)
    end
    periods[#periods + 1] = closed
  end
  return periods
end

local function write_past(state, periods, most)
  local rows = {}
  for i = max(1, #periods - most + 1), #periods do
    local row = {}
    for j, name in ipairs(CLOSED) do
      row[j] = periods[i][name] and string.format("%d", periods[i][name]) or "-"
    end
    rows[#rows + 1] = table.concat(row, " ")
  end
  state.past = rows[1] and table.concat(rows, ",")
end

-- What is left of a closed period's debt after the idle periods that followed it.
local function handed_on(closed, unit)
  return max(0, debt.unpaid(closed, unit) - closed.idle * (closed[UNITS[unit].limit] or 0))
end

-- Hands the debt of `old` to `new`, less what `idle` periods between them paid off.
function past.hand_on(old, new, idle, turns_are_open)
  local periods, closed = read_past(old), {}
  for _, name in ipairs(CLOSED) do
    closed[name] = old[name]
  end
  closed.idle = idle
  for unit, names in pairs(UNITS) do
    new[names.carried], new[names.limit] = positive(handed_on(closed, unit)), old[names.limit]
  end
  periods[#periods + 1] = closed
  write_past(new, periods, turns_are_open and 64 or 1)
end

-- Books `amounts` to the closed period that held `moment`, and passes the change in debt down to `state`.
function past.accrue_late(state, terms, amounts, moment)
  local periods = read_past(state)
  for unit, names in pairs(UNITS) do
    local limit, amount, change = tonumber(terms[unit]), amounts[unit], nil
    for _, closed in ipairs(periods) do
      if closed.ends > moment then
        closed[names.limit] = closed[names.limit] or limit
        local before = handed_on(closed, unit)
        if change then
          arrive(closed, unit, 0, change, closed[names.limit])
        else
          arrive(closed, unit, amount, 0, limit)
          closed[unit] = positive((closed[unit] or 0) + amount)
        end
        change = handed_on(closed, unit) - before
      end
    end
    state[names.limit] = state[names.limit] or limit
    arrive(state, unit, 0, change or overrun(amount, 0, limit), state[names.limit])
  end
  write_past(state, periods, #periods)
end

return past
