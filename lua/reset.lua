#!lua flags=allow-oom
-- Makes one window of one subject forget its spend, debt and thresholds so far.
--
-- KEYS, ARGV[1]: see lib/books.lua
-- ARGV[2]: { id, deadline, name, now? }
-- Returns { "ok" | "stale" | "expired", now }
local books = require("lib.books")
local counters = require("lib.counters")
local decode = require("lib.msgpack")
local receipts = require("lib.receipts")
local server = require("lib.server")

local plan, request = decode(ARGV[1]), decode(ARGV[2])
local now, subject = server.now(request), plan.subjects[1]

if not books.open(KEYS, plan, request, now) then
  return { "stale", now }
end
local status = receipts.status(KEYS[1], request, now)
if status then
  return { status == "done" and "ok" or status, now }
end

books.sweep(plan, nil, now)
for _, window in ipairs(subject.windows) do
  if window.name == request.name and window.kind == "rolling" then
    -- A baseline of running totals, so that the other windows keep the log.
    local head, notes = subject.log.head, counters.edit(subject.hash, "log")
    notes.resets, notes.reset_at = (notes.resets or 0) + 1, math.max(now, head.at)
    counters.replace(subject.hash, window.name, {
      serial = notes.resets, base_usd = head.usd, base_tokens = head.tokens,
      base_messages = head.messages, base_unknown = head.unknown,
    })
  elseif window.name == request.name then
    local resets = (subject.hash.groups[window.name] or {}).resets or 0
    counters.replace(subject.hash, window.name, {
      starts = window.starts, ends = window.ends, resets = resets + 1, reset_at = now,
    })
  end
end
receipts.add(KEYS[1], request, now, plan.dedupe)
books.close(plan, now)
return { "ok", now }
