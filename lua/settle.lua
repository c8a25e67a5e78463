#!lua flags=allow-oom
-- Books spend that has happened, and frees its hold if it has one: a settle, cancel, abort or charge.
--
-- KEYS, ARGV[1]: see lib/books.lua
-- ARGV[2]: { id, deadline, spend, now?, receipt?, label?, chat?, began?, message?, cancel?, abort?, quiet? }
--   `label` is the journal's id. `began` only counts where there is no hold, and `message` where
--   the admission did not take it. `quiet` says that nobody wants the rows.
-- Returns { "ok", now, events, rows, blocked } or { "stale" | "expired", now }
local decode = require("lib.msgpack")
local server = require("lib.server")
local shortcut = require("lib.shortcut")

local plan, request = decode(ARGV[1]), decode(ARGV[2])
local now = server.now(request)

return shortcut.settle(KEYS, plan, request, now) or require("lib.settling").settle(KEYS, plan, request, now)
