#!lua
-- Admits a turn to every window of every subject, or to none.
--
-- KEYS, ARGV[1]: see lib/books.lua
-- ARGV[2]: { id, deadline, usd, now?, tokens?, spend?, chat?, no_message?, unchecked?, refused? }
--   `refused` says that another cluster slot has refused already, so only readings are wanted.
-- Returns { "admitted", now, events, began, dollars left or nil, 1 if they are a lower bound }
--   or { "refused", now, events, rows, blocked } or { "stale" | "expired", now }
local decode = require("lib.msgpack")
local server = require("lib.server")
local shortcut = require("lib.shortcut")

local plan, request = decode(ARGV[1]), decode(ARGV[2])
local now = server.now(request)

return shortcut.admit(KEYS, plan, request, now) or require("lib.admission").admit(KEYS, plan, request, now)
