#!lua flags=allow-oom
-- The store's charge: one slot for all rolling windows, one bucket per first-use width.
--
-- KEYS: receipts, hash, log
-- ARGV[1]: { width? (the widest rolling window), buckets = { { name, kind, width } }, span, dedupe }
-- ARGV[2]: { id, deadline, at, amounts = { usd, tokens, messages, unknown } }
-- Returns { "ok" | "expired", now }
local counters = require("lib.counters")
local decode = require("lib.msgpack")
local log = require("lib.log")
local period = require("lib.period")
local receipts = require("lib.receipts")
local retention = require("lib.retention")
local server = require("lib.server")

local plan, request = decode(ARGV[1]), decode(ARGV[2])
local now, at = server.now(request), request.at

local hash, slots = counters.load(KEYS[2]), log.load(KEYS[3])
local status = receipts.status(KEYS[1], request, now)
if status then
  return { status == "done" and "ok" or status, now }
end

-- Slots up to log:floor are dropped. They are deleted a few at a time, so reads skip them.
if plan.width then
  local notes = counters.edit(hash, "log")
  if not slots.head.member then
    notes.floor = nil
  elseif notes.floor and at <= notes.floor then
    require("lib.backdating").rebase(slots, log.upto(slots, notes.floor), at - 1)
    notes.floor = at - 1
  end
  log.add(slots, at, request.amounts)
  if at < slots.head.at then
    require("lib.backdating").adjust(slots, at + 1, request.amounts)
  end
  local dropped = log.upto(slots, at - plan.width)
  if dropped.member then
    notes.floor = math.max(notes.floor or dropped.at, dropped.at)
  end
  if notes.floor then
    log.trim(slots, notes.floor)
  end
  notes.cursor = log.bound(slots, notes.cursor) or notes.cursor
  server.keep(KEYS[3], plan.width + slots.head.at - at, true)
elseif slots.head.member then
  redis.call("UNLINK", KEYS[3])
  counters.replace(hash, "log", nil)
end

local given, subject = { [""] = true, log = true }, { hash = hash }
for _, bucket in ipairs(plan.buckets) do
  given[bucket.name] = true
  period.enter(subject, bucket, at, 0)
  period.book(subject, bucket, bucket, request.amounts, hash.groups[bucket.name].starts, at)
end
for name in pairs(hash.groups) do
  if not given[name] then
    counters.replace(hash, name, nil)
  end
end

retention.save(hash, now, now + plan.span + math.max(0, slots.head.at - at), false)
receipts.add(KEYS[1], request, now, plan.dedupe)
return { "ok", now }
