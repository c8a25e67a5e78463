-- Windows that count one period at a time: first-use, calendar and total.
--
-- A window's group in the hash is the last period that was written to:
--   starts, ends                    absent for a total, and for a first-use window that is closed
--   since                           turns that began before this belong to an earlier period
--   usd, tokens, messages, unknown  its own spend
--   resets, reset_at                manual resets so far, and the time of the last
-- A calendar window comes with its current `starts` and `ends`; `width` is then its mean length.
local counters = require("lib.counters")
local debt = require("lib.debt")

local period = {}

local MOST = 2 ^ 53 - 1
local NOTHING = {}
local max, min = math.max, math.min

local function stored(subject, window)
  return subject.hash.groups[window.name] or NOTHING
end

local function covers(state, window, moment)
  return window.kind == "total" or (state.ends and moment < state.ends)
end

-- The period after the stored one. A first-use window stays closed unless it `opens`.
local function following(subject, window, opens)
  local old = stored(subject, window)
  local new = { resets = old.resets, reset_at = old.reset_at }
  local idle = 0
  if window.kind == "calendar" then
    new.starts, new.ends = window.starts, window.ends
    idle = old.ends and math.floor((new.starts - old.ends) / window.width + 0.5) or 0
  else
    new.starts, new.ends, new.since = opens, opens and opens + window.width, old.ends or old.since
  end
  if old.ends then
    debt.hand_on(old, new, idle, subject.turns_are_open)
  else
    new.past, new.limit_usd, new.limit_tokens = old.past, old.limit_usd, old.limit_tokens
    new.carried_usd, new.carried_tokens = old.carried_usd, old.carried_tokens
  end
  return new
end

local function open(subject, window, moment)
  if covers(stored(subject, window), window, moment) then
    return counters.edit(subject.hash, window.name)
  end
  return counters.replace(subject.hash, window.name, following(subject, window, moment))
end

local function add(state, unit, amount)
  if amount ~= 0 then
    state[unit] = max(0, min((state[unit] or 0) + amount, MOST))
  end
end

-- What a period has spent. Debt counts only where the window carries it.
function period.totals(state, window)
  local usd = window.carry and state.carried_usd or 0
  local tokens = window.carry and state.carried_tokens or 0
  return {
    usd = (state.usd or 0) + usd, tokens = (state.tokens or 0) + tokens,
    messages = state.messages or 0, unknown = state.unknown or 0,
    carried_usd = usd, carried_tokens = tokens,
    starts = state.starts, ends = state.ends, state = state,
  }
end

function period.spent(subject, window, now)
  local state = stored(subject, window)
  return period.totals(covers(state, window, now) and state or following(subject, window), window)
end

-- Milliseconds until the period ends (nil if it never does), and how many whole calendar
-- periods must pass after that before at most `allowed` of `unit` is left as debt.
function period.wait(window, spent, unit, allowed, now)
  if window.kind == "total" then
    return nil
  end
  local more = 0
  if window.kind == "calendar" and window.carry and unit ~= "messages" then
    more = max(0, math.ceil((debt.unpaid(spent.state, unit, window[unit]) - allowed) / window[unit]))
  end
  return (spent.ends or now + window.width) - now, more
end

-- A request arrives: its period opens, and learns the ceilings now in force.
function period.enter(subject, window, now, messages)
  local state = open(subject, window, now)
  if window.carry then
    debt.note_ceilings(state, window)
  end
  add(state, "messages", messages)
end

-- What a turn must remember in order to be booked later, by any replica.
function period.terms(subject, window)
  local terms = {
    name = window.name, kind = window.kind, width = window.width, resets = stored(subject, window).resets,
  }
  if window.carry and not window.shadow then -- as text, because cjson keeps 14 digits
    terms.usd = window.usd and string.format("%d", window.usd) or nil
    terms.tokens = window.tokens and string.format("%d", window.tokens) or nil
  end
  return terms
end

-- Books spend to the period in which its turn began, or to the first one after a reset since then.
function period.book(subject, window, terms, amounts, began, at)
  local state = stored(subject, window)
  local crossed_reset = state.reset_at and state.reset_at >= began
  local moment = crossed_reset and state.reset_at or began
  if window.kind == "calendar" and not (window.starts or covers(state, window, moment)) then
    return -- another replica's window, whose counters have expired
  end
  if state.since and moment < state.since then
    debt.accrue_late(counters.edit(subject.hash, window.name), terms, amounts, moment)
    return
  end
  local reopens = crossed_reset and not state.ends
  state = open(subject, window, reopens and max(at, moment) or moment)
  if window.kind == "calendar" and moment < state.starts then
    debt.accrue_late(state, terms, amounts, moment)
    return
  end
  if terms.usd or terms.tokens then
    debt.accrue(state, terms, amounts)
  end
  add(state, "usd", amounts.usd)
  add(state, "tokens", amounts.tokens)
  add(state, "messages", amounts.messages)
  add(state, "unknown", amounts.unknown)
end

-- Adds negative `amounts`, if the period still counts what the turn put there.
function period.refund(subject, terms, amounts, began)
  local state = stored(subject, terms)
  if state.resets == terms.resets and covers(state, terms, began) and began >= (state.starts or began) then
    period.book(subject, terms, terms, amounts, state.starts or began, began)
  end
end

-- Closes a first-use window that only an undone admission had opened.
function period.close_if_unused(subject, terms, began)
  local state = stored(subject, terms)
  local used = (state.usd or 0) + (state.tokens or 0) + (state.messages or 0) + (state.unknown or 0) > 0
  if terms.kind == "first_use" and state.starts == began and not used and not debt.is_involved(state) then
    state = counters.edit(subject.hash, terms.name)
    state.starts, state.ends = nil, nil
    state.usd, state.tokens, state.messages, state.unknown = nil, nil, nil, nil
  end
end

function period.reset(subject, window, now)
  counters.replace(subject.hash, window.name, {
    starts = window.starts, ends = window.ends,
    resets = (stored(subject, window).resets or 0) + 1, reset_at = now,
  })
end

-- Whether these counters must outlive any expiry: a total, or debt.
function period.is_lasting(state)
  if not state.ends and (state.usd or state.tokens or state.messages or state.unknown) then
    return true
  end
  return debt.is_involved(state) and debt.unpaid(state, "usd") + debt.unpaid(state, "tokens") > 0
end

return period
