#!lua flags=allow-oom
-- Books spend that has happened, and frees its hold if it has one: a settle, cancel, abort or charge.
--
-- KEYS, ARGV[1]: see lib/books.lua
-- ARGV[2]: { id, deadline, spend, now?, receipt?, label?, chat?, began?, message?, cancel?, abort? }
--   `label` is the journal's id. `began` and `message` only count where there is no hold.
-- Returns { "ok", now, events, rows, blocked } or { "stale" | "expired", now }
local books = require("lib.books")
local decode = require("lib.msgpack")
local holds = require("lib.holds")
local period = require("lib.period")
local readings = require("lib.readings")
local receipts = require("lib.receipts")
local rolling = require("lib.rolling")
local server = require("lib.server")
local spend = require("lib.spend")
local thresholds = require("lib.thresholds")

local plan, request = decode(ARGV[1]), decode(ARGV[2])
local now, id, subjects = server.now(request), request.id, plan.subjects
local label = request.label or id

if not books.open(KEYS, plan, id, now, true) then
  return { "stale", now }
end
-- A hold that is still here proves that its turn has not settled, however late this call is.
local status = receipts.status(KEYS[1], request, now)
if subjects[1].holds.own then
  status = nil
elseif status == "expired" then
  return { "expired", now }
end
for _, subject in ipairs(subjects) do
  if request.cancel and subject.width then
    rolling.check_returned(subject)
  end
end

books.sweep(plan, id, now)

local function undo(subject, hold)
  spend.return_message(subject, hold, now)
  if not request.spend[1] then
    spend.refund_estimate(subject, hold, label, now)
  end
  if request.abort then
    thresholds.forget(subject, id .. "+")
    for _, terms in ipairs(subject.holds.records == 0 and hold.periods or {}) do
      period.close_if_unused(subject, terms, hold.began)
    end
  end
end

local function settle(subject)
  local hold, messages = subject.holds.own, 0
  if hold then
    holds.release(subject.holds, hold)
    holds.delete(subject.holds, id)
    if request.cancel then
      undo(subject, hold)
    end
  else
    for _, window in ipairs(subject.windows) do
      if window.kind ~= "rolling" and request.spend[1] and not request.began then
        period.enter(subject, window, now, 0)
      end
    end
    hold, messages = spend.new_hold(subject, math.min(request.began or now, now)), request.message and 1 or 0
    hold.chat = request.chat
  end
  spend.book(subject, hold, label, request.spend, messages, now, now)
end

if not status then
  for _, subject in ipairs(subjects) do
    settle(subject)
  end
  receipts.add(KEYS[1], request, now, plan.dedupe)
end
local rows = readings.rows(subjects, readings.need(plan, {}), false, now)
local events = thresholds.cross(plan, id, now)
books.close(plan, now, request.spend[1])
return { "ok", now, events, rows, plan.blocked }
