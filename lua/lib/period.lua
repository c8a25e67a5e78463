-- Windows that count one period at a time: first-use, calendar and total.
--
-- A window's group in the hash is the last period that was written to:
--   starts, ends                    absent for a total, and for a first-use window that is closed
--   since                           turns that began before this belong to an earlier period
--   usd, tokens, messages, unknown  its own spend
--   uses                            requests that hold a first-use window open until it has spend
--   resets, reset_at                manual resets so far, and the time of the last
-- A calendar window comes with its current `starts` and `ends`; `width` is then its mean length.
local counters = require("lib.counters")

local period = {}

local MOST = 2 ^ 53 - 1
local NOTHING = {}

-- The stored period, and whether it lasts past `moment`.
local function stored(subject, window, moment)
  local state = subject.hash.groups[window.name] or NOTHING
  return state, (state.ends and moment < state.ends) or window.kind == "total"
end
period.stored = stored

local function add(state, unit, amount)
  if amount ~= 0 then
    state[unit] = math.max(0, math.min((state[unit] or 0) + amount, MOST))
  end
end

-- The period after `old`. A first-use window stays closed unless it `opens`.
local function following(subject, window, old, opens)
  local new = { resets = old.resets, reset_at = old.reset_at }
  local idle = 0
  if window.kind == "calendar" then
    new.starts, new.ends = window.starts, window.ends
    idle = old.ends and math.floor((new.starts - old.ends) / window.width + 0.5) or 0
  else
    new.starts, new.ends, new.since = opens, opens and opens + window.width, old.ends or old.since
    if opens and not (new.since or old.reset_at) then -- the counters of an earlier window may have expired
      new.since = opens - window.width + 1
    end
  end
  if not old.ends then
    new.past, new.limit_usd, new.limit_tokens = old.past, old.limit_usd, old.limit_tokens
    new.carried_usd, new.carried_tokens = old.carried_usd, old.carried_tokens
  elseif window.carry or old.limit_usd or old.limit_tokens then
    require("lib.debt").hand_on(old, new, idle, subject.turns_are_open)
  end
  return new
end

local function open(subject, window, moment)
  local state, covers = stored(subject, window, moment)
  if covers then
    return counters.edit(subject.hash, window.name)
  end
  return counters.replace(subject.hash, window.name, following(subject, window, state, moment))
end

-- Returns usd, tokens, messages, charges of unknown cost, and the period. It is the one around
-- `now`, or without that the stored one. Debt counts only where the window carries it.
function period.spent(subject, window, now)
  local state, covers = stored(subject, window, now or 0)
  if now and not covers then
    state = following(subject, window, state)
  end
  local usd, tokens = state.usd or 0, state.tokens or 0
  if window.carry then
    usd, tokens = usd + (state.carried_usd or 0), tokens + (state.carried_tokens or 0)
  end
  return usd, tokens, state.messages or 0, state.unknown or 0, state
end

-- A request arrives: its period opens, and learns the ceilings now in force.
function period.enter(subject, window, now, messages)
  local state = open(subject, window, now)
  if window.carry then
    state.limit_usd, state.limit_tokens = window.usd or state.limit_usd, window.tokens or state.limit_tokens
  end
  add(state, "messages", messages)
  add(state, "uses", window.kind == "first_use" and 1 or 0)
end

-- What a turn must remember of each period in order to be booked later, by any replica.
function period.terms(subject)
  local periods = {}
  for _, window in ipairs(subject.windows) do
    if window.kind ~= "rolling" then
      local terms = { resets = stored(subject, window, 0).resets }
      if window.carry and not window.shadow then -- as text, because cjson keeps 14 digits
        terms.usd = window.usd and string.format("%d", window.usd) or nil
        terms.tokens = window.tokens and string.format("%d", window.tokens) or nil
      end
      periods[window.name] = terms
    end
  end
  return periods
end

-- Books spend to the period in which its turn began, or to the first one after a reset since then.
function period.book(subject, window, terms, amounts, began, at)
  local state = stored(subject, window, began)
  local crossed_reset = state.reset_at and state.reset_at >= began
  local moment = crossed_reset and state.reset_at or began
  if window.kind == "calendar" and not (window.starts or (state.ends and moment < state.ends)) then
    return -- another replica's window, whose counters have expired
  end
  if state.since and moment < state.since then
    require("lib.debt").accrue_late(counters.edit(subject.hash, window.name), terms, amounts, moment)
    return
  end
  local reopens = crossed_reset and not state.ends
  state = open(subject, window, reopens and math.max(at, moment) or moment)
  if window.kind == "calendar" and moment < state.starts then
    require("lib.debt").accrue_late(state, terms, amounts, moment)
    return
  end
  add(state, "uses", reopens and window.kind == "first_use" and 1 or 0)
  if terms.usd or terms.tokens then
    require("lib.debt").accrue(state, terms, amounts)
  end
  add(state, "usd", amounts.usd)
  add(state, "tokens", amounts.tokens)
  add(state, "messages", amounts.messages)
  add(state, "unknown", amounts.unknown)
end

return period
