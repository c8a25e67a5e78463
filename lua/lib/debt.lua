-- Overrun that one period hands to the next. Each function takes a period's counters:
--   carried_*  debt that it took on, which counts as spent
--   owed_*     spend past the ceiling under which that spend was admitted
--   limit_*    the last ceiling that it saw, which is how much carried debt it pays off
--   past       closed periods, oldest first, for turns that settle after theirs has ended
local debt = {}

local max = math.max

local UNITS = {
  usd = { carried = "carried_usd", owed = "owed_usd", limit = "limit_usd" },
  tokens = { carried = "carried_tokens", owed = "owed_tokens", limit = "limit_tokens" },
}

local function positive(amount)
  return amount > 0 and amount or nil
end

-- How much of a period's own spend is past `limit`, once its carried debt has been counted.
local function overrun(own, carried, limit)
  return limit and limit > 0 and max(0, own - max(0, limit - carried)) or 0
end

function debt.is_involved(state)
  return state.carried_usd or state.owed_usd or state.carried_tokens or state.owed_tokens
end

-- What the next period starts with.
function debt.unpaid(state, unit, limit)
  local names = UNITS[unit]
  return (state[names.owed] or 0) + max(0, (state[names.carried] or 0) - (limit or state[names.limit] or 0))
end

-- Spend or debt arrives, or is taken back, and meets `limit`. Call before `spend` is added.
local function arrive(state, unit, spend, carry, limit)
  local names = UNITS[unit]
  local own, carried = state[unit] or 0, state[names.carried] or 0
  local change = overrun(own + spend, carried + carry, limit) - overrun(own, carried, limit)
  state[names.owed] = positive((state[names.owed] or 0) + change)
  state[names.carried] = positive(carried + carry)
end

-- Call before `amounts` are added. `terms` has the ceilings under which they were admitted.
function debt.accrue(state, terms, amounts)
  for unit, names in pairs(UNITS) do
    local limit = tonumber(terms[unit])
    if limit then
      arrive(state, unit, amounts[unit], 0, limit)
      state[names.limit] = state[names.limit] or limit
    end
  end
end

-- A closed period is these counters, with "-" for one that is absent. `idle` periods followed it.
local CLOSED = {
  "ends", "idle",
  "usd", "carried_usd", "owed_usd", "limit_usd", "tokens", "carried_tokens", "owed_tokens", "limit_tokens",
}

local function read_past(state)
  local past = {}
  for row in string.gmatch(state.past or "", "[^,]+") do
    local closed, i = {}, 0
    for number in string.gmatch(row, "%S+") do
      i = i + 1
      closed[CLOSED[i]] = tonumber(number)
    end
    past[#past + 1] = closed
  end
  return past
end

local function write_past(state, past, most)
  local rows = {}
  for i = max(1, #past - most + 1), #past do
    local row = {}
    for j, name in ipairs(CLOSED) do
      row[j] = past[i][name] and string.format("%d", past[i][name]) or "-"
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
function debt.hand_on(old, new, idle, turns_are_open)
  local past, closed = read_past(old), {}
  for _, name in ipairs(CLOSED) do
    closed[name] = old[name]
  end
  closed.idle = idle
  for unit, names in pairs(UNITS) do
    new[names.carried], new[names.limit] = positive(handed_on(closed, unit)), old[names.limit]
  end
  past[#past + 1] = closed
  write_past(new, past, turns_are_open and 64 or 1)
end

-- Books `amounts` to the closed period that held `moment`, and passes the change in debt down to `state`.
function debt.accrue_late(state, terms, amounts, moment)
  local past = read_past(state)
  for unit, names in pairs(UNITS) do
    local limit, amount, change = tonumber(terms[unit]), amounts[unit], nil
    for _, closed in ipairs(past) do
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
  write_past(state, past, #past)
end

return debt
