-- Overrun that one period hands to the next. Each function takes a period's counters:
--   carried_*  debt that it took on, which counts as spent
--   owed_*     spend past the ceiling under which that spend was admitted
--   limit_*    the last ceiling that it saw, which is how much carried debt it pays off
--   past       closed periods, oldest first, for turns that settle after theirs has ended
local debt = {}

local max, min = math.max, math.min

local UNITS = {
  usd = { carried = "carried_usd", owed = "owed_usd", limit = "limit_usd" },
  tokens = { carried = "carried_tokens", owed = "owed_tokens", limit = "limit_tokens" },
}

local function positive(amount)
  return amount > 0 and amount or nil
end

-- How much of `amount`, added to `spent`, is past `limit`.
local function overrun(spent, amount, limit)
  return limit and limit > 0 and max(0, min(amount, spent + amount - limit)) or 0
end

local function spent_in(state, unit)
  return (state[unit] or 0) + (state[UNITS[unit].carried] or 0)
end

function debt.is_involved(state)
  return state.carried_usd or state.owed_usd or state.carried_tokens or state.owed_tokens
end

-- What the next period starts with.
function debt.unpaid(state, unit, limit)
  local names = UNITS[unit]
  return (state[names.owed] or 0) + max(0, (state[names.carried] or 0) - (limit or state[names.limit] or 0))
end

function debt.note_ceilings(state, window)
  state.limit_usd, state.limit_tokens = window.usd or state.limit_usd, window.tokens or state.limit_tokens
end

-- Call before `amounts` are added. `terms` has the ceilings under which they were admitted.
function debt.accrue(state, terms, amounts)
  for unit, names in pairs(UNITS) do
    local limit, amount = tonumber(terms[unit]), amounts[unit]
    if limit then
      local spent = spent_in(state, unit)
      local change = amount >= 0 and overrun(spent, amount, limit) or -overrun(spent + amount, -amount, limit)
      state[names.owed] = positive((state[names.owed] or 0) + change)
      state[names.limit] = state[names.limit] or limit
    end
  end
end

-- A closed period is "end", then "spent limit room" for usd and for tokens.
-- Room is what the idle periods that followed it could still have paid off.
local function read_past(state)
  local past = {}
  for row in string.gmatch(state.past or "", "[^,]+") do
    local n = {}
    for number in string.gmatch(row, "%S+") do
      n[#n + 1] = tonumber(number)
    end
    past[#past + 1] = {
      ends = n[1],
      usd = { spent = n[2], limit = n[3], room = n[4] },
      tokens = { spent = n[5], limit = n[6], room = n[7] },
    }
  end
  return past
end

local function write_past(state, past, most)
  local rows = {}
  for i = max(1, #past - most + 1), #past do
    local usd, tokens = past[i].usd, past[i].tokens
    rows[#rows + 1] = string.format("%d %d %d %d %d %d %d",
      past[i].ends, usd.spent, usd.limit, usd.room, tokens.spent, tokens.limit, tokens.room)
  end
  state.past = rows[1] and table.concat(rows, ",")
end

-- Hands the debt of `old` to `new`, less what `idle` periods between them paid off.
function debt.hand_on(old, new, idle, turns_are_open)
  if not (old.limit_usd or old.limit_tokens) then
    return
  end
  local past, closed = read_past(old), { ends = old.ends }
  for unit, names in pairs(UNITS) do
    local limit, unpaid = old[names.limit] or 0, debt.unpaid(old, unit)
    local paid = min(idle * limit, 2 ^ 53)
    new[names.carried], new[names.limit] = positive(unpaid - paid), old[names.limit]
    closed[unit] = { spent = spent_in(old, unit), limit = limit, room = max(0, paid - unpaid) }
  end
  past[#past + 1] = closed
  write_past(new, past, turns_are_open and 64 or 1)
end

-- Books `amounts` to the closed period that held `moment`, and passes their overrun down to `state`.
function debt.accrue_late(state, terms, amounts, moment)
  local past = read_past(state)
  for unit, names in pairs(UNITS) do
    local limit, left, found = tonumber(terms[unit]), max(0, amounts[unit]), false
    for _, closed in ipairs(past) do
      if limit and closed.ends > moment then
        local row = closed[unit]
        local over = (found and row.limit == 0) and left
          or overrun(row.spent, left, found and row.limit or limit)
        local paid = min(over, row.room)
        row.spent, row.room, left, found = row.spent + left, row.room - paid, over - paid, true
      end
    end
    if not found then
      left = overrun(0, left, limit)
    end
    if left > 0 then
      -- Debt that arrives late can push this period's own spend past its ceiling.
      local pays, carried = state[names.limit] or limit, state[names.carried] or 0
      local pushed = overrun(spent_in(state, unit), left, pays) - overrun(carried, left, pays)
      state[names.owed] = positive((state[names.owed] or 0) + pushed)
      state[names.carried], state[names.limit] = carried + left, pays
    end
  end
  write_past(state, past, #past)
end

return debt
