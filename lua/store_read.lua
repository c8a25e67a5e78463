#!lua flags=no-writes
-- The store's read.
--
-- KEYS: hash, log
-- ARGV[1]: { windows = { { name, kind, width } } }
-- ARGV[2]: { at }
-- Returns { "ok", nil, { { usd, tokens, unknown, when the oldest charge leaves or nil } } }
local counters = require("lib.counters")
local decode = require("lib.msgpack")
local log = require("lib.log")
local period = require("lib.period")

local plan, at = decode(ARGV[1]), decode(ARGV[2]).at

local hash, slots = counters.load(KEYS[1]), log.load(KEYS[2])
local floor = hash.groups.log and hash.groups.log.floor or -math.huge

local rows = {}
for index, window in ipairs(plan.windows) do
  if window.kind == "rolling" then
    local cutoff = math.max(at - window.width, floor)
    local from, to = log.upto(slots, cutoff), log.upto(slots, math.max(at, floor))
    local leaves = to.at > from.at and log.after(slots, cutoff).at + window.width
    rows[index] = { to.usd - from.usd, to.tokens - from.tokens, to.unknown - from.unknown, leaves }
  else
    local usd, tokens, _, unknown, state = period.spent({ hash = hash }, window, at)
    rows[index] = { usd, tokens, unknown, state.ends or false }
  end
end
return { "ok", false, rows }
