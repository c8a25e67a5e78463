#!lua flags=allow-oom
-- Reads every window. It writes only to book holds whose leases have lapsed.
--
-- KEYS, ARGV[1]: see lib/books.lua
-- ARGV[2]: { id, now? }
-- Returns { "ok", now, events, rows, blocked } or { "stale", now }
local books = require("lib.books")
local ceilings = require("lib.ceilings")
local decode = require("lib.msgpack")
local readings = require("lib.readings")
local server = require("lib.server")

local plan, request = decode(ARGV[1]), decode(ARGV[2])
local now = server.now(request)

if not books.open(KEYS, plan, request, now) then
  return { "stale", now }
end
books.sweep(plan, nil, now)
local rows = readings.rows(plan.subjects, ceilings.need(plan), false, now)
return { "ok", now, books.close(plan, now, plan.due and request.id), rows, plan.blocked }
