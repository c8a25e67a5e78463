#!lua flags=allow-oom
-- Reads every window. It writes only to book holds whose leases have lapsed.
--
-- KEYS, ARGV[1]: see lib/books.lua
-- ARGV[2]: { id, now? }
-- Returns { "ok", now, events, rows, blocked } or { "stale", now }
local books = require("lib.books")
local decode = require("lib.msgpack")
local readings = require("lib.readings")
local server = require("lib.server")
local thresholds = require("lib.thresholds")

local plan, request = decode(ARGV[1]), decode(ARGV[2])
local now = server.now(request)

if not books.open(KEYS, plan, request.id, now) then
  return { "stale", now }
end
local swept = books.sweep(plan, nil, now)
local rows = readings.rows(plan.subjects, readings.need(plan, {}), false, now)
local events = swept and thresholds.cross(plan, request.id, now) or {}
books.close(plan, now)
return { "ok", now, events, rows, plan.blocked }
