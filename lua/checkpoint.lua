#!lua flags=allow-oom
-- Renews a turn's lease and saves its spend so far. A turn whose lease had lapsed holds again.
--
-- KEYS, ARGV[1]: see lib/books.lua
-- ARGV[2]: { id, serial, usd, tokens, spend?, now? }
-- Returns { "ok", now, events } or { "stale", now }
local books = require("lib.books")
local decode = require("lib.msgpack")
local holds = require("lib.holds")
local server = require("lib.server")

local plan, request = decode(ARGV[1]), decode(ARGV[2])
local now, id = server.now(request), request.id

if not books.open(KEYS, plan, request, now) then
  return { "stale", now }
end
books.sweep(plan, id, now)

for _, subject in ipairs(plan.subjects) do
  local hold = subject.holds.own
  if hold and request.serial > (hold.serial or 0) then -- a delayed checkpoint must not undo a later one
    holds.release(subject.holds, hold)
    local billed = hold.billed or { usd = 0, tokens = 0 }
    hold.usd, hold.tokens = math.max(0, request.usd - billed.usd), math.max(0, request.tokens - billed.tokens)
    hold.spend, hold.serial, hold.lapsed = request.spend, request.serial, nil
    holds.lease(plan, subject, id, hold, now)
  end
end
return { "ok", now, books.close(plan, now, plan.due and id .. "#" .. request.serial) }
