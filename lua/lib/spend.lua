-- Books journal entries to a subject's windows, for a turn that settles or whose lease lapses.
--
-- A hold names the windows that admitted it, so a replica with other windows books it correctly.
-- Its `billed` is what an earlier lapse has charged already.
local holds = require("lib.holds")
local journal = require("lib.journal")
local period = require("lib.period")
local rolling = require("lib.rolling")

local spend = {}

local LATE_SETTLE = 7 * 86400000 -- how long a lapsed hold is remembered

local function sum(entries)
  local amounts = { usd = 0, tokens = 0, messages = 0, unknown = 0 }
  for _, entry in ipairs(entries) do
    amounts.usd, amounts.tokens = amounts.usd + entry.usd, amounts.tokens + entry.tokens
    amounts.unknown = entry.cost_unknown and 1 or amounts.unknown
  end
  return amounts
end

-- The part of `entries` that exceeds what was billed.
local function beyond(entries, billed)
  local usd, tokens, rest = billed.usd, billed.tokens, {}
  for _, entry in ipairs(entries) do
    local part = {}
    for field, value in pairs(entry) do
      part[field] = value
    end
    part.usd, part.tokens = math.max(0, entry.usd - usd), math.max(0, entry.tokens - tokens)
    usd, tokens = usd - (entry.usd - part.usd), tokens - (entry.tokens - part.tokens)
    if part.usd > 0 or part.tokens > 0 or (part.cost_unknown and billed.unknown == 0) then
      rest[#rest + 1] = part
    end
  end
  return rest
end

-- The record of a turn that begins now, before it holds anything.
function spend.new_hold(subject, began)
  local periods = {}
  for _, window in ipairs(subject.windows) do
    if window.kind ~= "rolling" then
      periods[#periods + 1] = period.terms(subject, window)
    end
  end
  return { began = began, periods = periods, width = subject.width }
end

local function own_window(subject, terms)
  for _, window in ipairs(subject.windows) do
    if window.name == terms.name then
      return window
    end
  end
  return terms
end

-- Returns the amounts that were booked, and the time of their slot.
function spend.book(subject, hold, id, entries, messages, at, now)
  if hold.billed then
    entries = beyond(entries, hold.billed)
  end
  local amounts = sum(entries)
  amounts.messages = messages
  if entries[1] or messages > 0 then
    for _, terms in ipairs(hold.periods) do
      period.book(subject, own_window(subject, terms), terms, amounts, hold.began, at)
    end
    if subject.journal then
      journal.add(subject.journal, entries, id, hold.chat, at, now)
    end
    if hold.width and amounts.usd + amounts.tokens + amounts.unknown + messages > 0 then
      at = rolling.add(subject, hold.width, amounts, at, now)
    end
  end
  return amounts, at
end

-- Gives back the message of a turn that never reached the model.
function spend.return_message(subject, hold, now)
  if hold.message then
    for _, terms in ipairs(hold.periods) do
      period.refund(subject, terms, { usd = 0, tokens = 0, messages = -1, unknown = 0 }, hold.began)
    end
    if hold.width then
      rolling.return_message(subject, hold.message, hold.began, now)
    end
  end
end

-- Gives back the estimate that a lapse billed to a turn that never reached the model.
function spend.refund_estimate(subject, hold, id, now)
  local billed = hold.billed
  if not billed then
    return
  end
  local amounts = { -- not -x, which would write a zero as -0
    usd = 0 - billed.usd, tokens = 0 - billed.tokens, messages = 0, unknown = 0 - billed.unknown,
  }
  for _, terms in ipairs(hold.periods) do
    period.refund(subject, terms, amounts, hold.began)
  end
  if hold.width and billed.at then
    rolling.refund(subject, amounts, billed.at, now)
  end
  if subject.journal then
    local entry = { kind = "refund", usd = amounts.usd, tokens = amounts.tokens, estimated = true }
    journal.add(subject.journal, { entry }, id, hold.chat, now, now)
  end
end

local function lapse(subject, id, hold, at, now)
  if hold.spend then
    for _, entry in ipairs(hold.spend) do
      entry.estimated = true
    end
    local amounts, slot_time = spend.book(subject, hold, id, hold.spend, 0, at, now)
    local billed = hold.billed or { usd = 0, tokens = 0, unknown = 0, at = slot_time }
    billed.usd, billed.tokens = billed.usd + amounts.usd, billed.tokens + amounts.tokens
    billed.unknown = billed.unknown + amounts.unknown
    billed.at = not hold.billed and slot_time or nil -- two slots cannot be refunded as one
    hold.billed, hold.spend = billed, nil
  end
  hold.lapsed = true
  holds.put(subject.holds, id, hold, now + LATE_SETTLE, LATE_SETTLE)
end

-- Frees a batch of holds whose leases have lapsed, and bills each its last checkpoint.
function spend.sweep(subject, own_id, now)
  local due = subject.holds.due
  for i = 1, #due, 2 do
    local id = due[i]
    if id ~= own_id then
      local hold = holds.get(subject.holds, id)
      if hold then
        holds.release(subject.holds, hold)
      end
      if hold and not hold.lapsed then
        lapse(subject, id, hold, due[i + 1] + 0, now)
      else
        holds.delete(subject.holds, id)
      end
    end
  end
end

return spend
