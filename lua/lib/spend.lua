-- Books journal entries to a subject's windows, for a turn that settles or whose lease lapses.
--
-- A hold names the windows that admitted it, so a replica with other windows books it correctly.
local journal = require("lib.journal")
local period = require("lib.period")
local rolling = require("lib.rolling")

local spend = {}

function spend.window_named(subject, name)
  for _, window in ipairs(subject.windows) do
    if window.name == name then
      return window
    end
  end
  return require("lib.foreign").window(name)
end

-- Returns the amounts that were booked, and the time of their slot. The caller keeps the journal.
function spend.book(subject, hold, entries, messages, at, now)
  local usd, tokens, unknown = journal.sum(entries)
  local amounts = { usd = usd, tokens = tokens, messages = messages, unknown = unknown }
  if entries[1] or messages > 0 then
    for name, terms in pairs(hold.periods) do
      period.book(subject, spend.window_named(subject, name), terms, amounts, hold.began, at)
    end
    if hold.width and usd + tokens + unknown + messages > 0 then
      at = rolling.add(subject, hold.width, amounts, at, now)
    end
  end
  return amounts, at
end

return spend
