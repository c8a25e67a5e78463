-- Overrun that one period hands to the next. Each function takes a period's counters:
--   carried_*  debt that it took on, which counts as spent
--   owed_*     spend past the ceiling under which that spend was admitted
--   limit_*    the last ceiling that it saw, which is how much carried debt it pays off
--   past       closed periods, oldest first, for turns that settle after theirs has ended
local counters = require("lib.counters")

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

local function accrue(hash, name, unit, amount, limit)
  local names, state = UNITS[unit], hash.groups[name]
  local carried = state[names.carried] or 0
  if overrun((state[unit] or 0) + max(0, amount), carried, limit) > 0 or not state[names.limit] then
    state = counters.edit(hash, name)
    arrive(state, unit, amount, 0, limit)
    state[names.limit] = state[names.limit] or limit
  end
end

-- Call before `amounts` are added. `terms` has the ceilings under which they were admitted.
function debt.accrue(hash, name, terms, amounts)
  if terms.usd then
    accrue(hash, name, "usd", amounts.usd, terms.usd + 0)
  end
  if terms.tokens then
    accrue(hash, name, "tokens", amounts.tokens, terms.tokens + 0)
  end
end

debt.UNITS, debt.arrive, debt.overrun, debt.positive = UNITS, arrive, overrun, positive

return debt
