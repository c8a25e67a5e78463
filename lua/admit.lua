#!lua
-- Admits a turn to every window of every subject, or to none.
--
-- KEYS, ARGV[1]: see lib/books.lua
-- ARGV[2]: { id, deadline, now?, usd?, tokens?, spend?, chat?, no_message?, unchecked?, refused? }
--   `refused` says that another cluster slot has refused already, so only readings are wanted.
-- Returns { "admitted", now, events, began, dollars left or nil, 1 if they are a lower bound }
--   or { "refused", now, events, rows, blocked } or { "stale" | "expired", now }
local books = require("lib.books")
local debt = require("lib.debt")
local decode = require("lib.msgpack")
local period = require("lib.period")
local readings = require("lib.readings")
local receipts = require("lib.receipts")
local rolling = require("lib.rolling")
local server = require("lib.server")
local spend = require("lib.spend")
local thresholds = require("lib.thresholds")

local plan, request = decode(ARGV[1]), decode(ARGV[2])
local now, id, subjects = server.now(request), request.id, plan.subjects

if not books.open(KEYS, plan, id, now) then
  return { "stale", now }
end
if receipts.status(KEYS[1], request, now) then
  return { "expired", now } -- aborted, settled, or too old to tell
end
local repeated = subjects[1].holds.own
books.sweep(plan, id, now)

local need = readings.need(plan, request)
local busy = plan.home and plan.max_concurrent and subjects[1].holds.running >= plan.max_concurrent
local fits = not (request.refused or busy or plan.blocked == 1)
local left, unknown = false, 0
for _, subject in ipairs(subjects) do
  local own = subject.holds.own
  local held = subject.holds.usd - (own and not own.lapsed and own.usd or 0)
  for _, window in ipairs(subject.windows) do
    local spent = readings.spent(subject, window, now)
    fits = fits and not readings.judge(subject, window, spent, need, subject.holds, now)
    if window.usd ~= nil and spent.unknown > 0 then
      unknown = 1
    end
    if window.usd and not window.shadow then
      left = math.min(left or window.usd, math.max(0, window.usd - spent.usd - held))
    end
    window.in_debt = window.carry and debt.is_involved(spent.state)
  end
end

if not (fits or repeated or request.unchecked) then
  for _, subject in ipairs(subjects) do
    for _, window in ipairs(subject.windows) do
      if window.in_debt then
        period.enter(subject, window, now, 0)
      end
    end
  end
  local rows = readings.rows(subjects, need, true, now)
  local events = thresholds.cross(plan, id .. "+", now)
  books.close(plan, now)
  return { "refused", now, events, rows, plan.blocked }
end

local function take(subject)
  local messages = request.no_message and 0 or 1
  for _, window in ipairs(subject.windows) do
    if window.kind ~= "rolling" then
      period.enter(subject, window, now, messages)
    end
  end
  local hold = spend.new_hold(subject, now)
  hold.usd, hold.tokens, hold.spend, hold.chat = request.usd, request.tokens, request.spend, request.chat
  hold.slot = not request.unchecked or nil
  if messages == 1 and subject.width then
    rolling.add(subject, subject.width, { usd = 0, tokens = 0, messages = 1, unknown = 0 }, now, now)
    hold.message = subject.log.head.messages
  elseif messages == 1 then
    hold.message = 1
  elseif subject.width then
    rolling.widen(subject, subject.width)
  end
  books.hold(plan, subject, id, hold, now)
end

if not repeated then
  for _, subject in ipairs(subjects) do
    take(subject)
  end
end
local events = thresholds.cross(plan, id .. "+", now)
books.close(plan, now, true)
return { "admitted", now, events, repeated and repeated.began or now, left, unknown }
