#!lua flags=allow-oom
-- Makes one window of one subject forget its spend, debt and thresholds so far.
--
-- KEYS, ARGV[1]: see lib/books.lua
-- ARGV[2]: { id, deadline, name, now? }
-- Returns { "ok" | "stale" | "expired", now }
local books = require("lib.books")
local decode = require("lib.msgpack")
local period = require("lib.period")
local receipts = require("lib.receipts")
local rolling = require("lib.rolling")
local server = require("lib.server")

local plan, request = decode(ARGV[1]), decode(ARGV[2])
local now, subject = server.now(request), plan.subjects[1]

if not books.open(KEYS, plan, request.id, now) then
  return { "stale", now }
end
local status = receipts.status(KEYS[1], request, now)
if status then
  return { status == "done" and "ok" or status, now }
end

books.sweep(plan, nil, now)
for _, window in ipairs(subject.windows) do
  if window.name == request.name then
    (window.kind == "rolling" and rolling or period).reset(subject, window, now)
  end
end
receipts.add(KEYS[1], request, now, plan.dedupe)
books.close(plan, now)
return { "ok", now }
