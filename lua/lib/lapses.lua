-- Holds whose leases have run out. A hold's `billed` is what its lapses have charged so far.
local holds = require("lib.holds")
local journal = require("lib.journal")
local spend = require("lib.spend")

local lapses = {}

local LATE_SETTLE = 7 * 86400000 -- how long a lapsed hold is remembered
lapses.LATE_SETTLE = LATE_SETTLE

-- The part of `entries` that exceeds what was billed.
function lapses.beyond(entries, billed)
  local usd, tokens, rest = billed.usd, billed.tokens, {}
  for _, entry in ipairs(entries) do
    local part = {}
    for field, value in pairs(entry) do
      part[field] = value
    end
    part.usd, part.tokens = math.max(0, entry.usd - usd), math.max(0, entry.tokens - tokens)
    usd, tokens = usd - (entry.usd - part.usd), tokens - (entry.tokens - part.tokens)
    if part.usd > 0 or part.tokens > 0 or (part.cost_unknown and billed.unknown == 0) then
      rest[#rest + 1] = part
    end
  end
  if rest[1] and select(3, journal.sum(entries)) > select(3, journal.sum(rest)) then
    rest[1].cost_unknown = true -- the unpriced part may be what has grown, whichever entry is left
  end
  return rest
end

local function bill(subject, id, hold, at, now)
  local entries = hold.billed and lapses.beyond(hold.spend, hold.billed) or hold.spend
  local amounts, slot_time = spend.book(subject, hold, entries, 0, at, now)
  if subject.journal then
    for _, entry in ipairs(entries) do
      entry.estimated = true
    end
    journal.add(subject.journal, entries, id, hold.chat, at, now)
  end
  local billed = hold.billed or { usd = 0, tokens = 0, unknown = 0 }
  billed.usd, billed.tokens = billed.usd + amounts.usd, billed.tokens + amounts.tokens
  billed.unknown = billed.unknown + amounts.unknown
  if not hold.billed then -- a refund must know which resets came before
    billed.at, billed.after = slot_time, (subject.hash.groups.log or {}).resets or 0
    for name, terms in pairs(hold.periods) do
      terms.billed_after = (subject.hash.groups[name] or {}).resets or 0
    end
  elseif amounts.usd + amounts.tokens + amounts.unknown > 0 then
    billed.at = nil -- two slots cannot be refunded as one
  end
  hold.billed, hold.spend = billed, nil
end

-- Frees a batch of lapsed holds, and bills each its last checkpoint.
function lapses.sweep(subject, own_id, now)
  local self, due = subject.holds, subject.due
  for i = 1, #due, 2 do
    local id = due[i]
    if id ~= own_id then
      local record = redis.call("HGET", self.key, "turn:" .. id)
      local hold = record and cjson.decode(record)
      if hold and not hold.lapsed then
        holds.release(self, hold)
        if hold.spend then
          bill(subject, id, hold, due[i + 1] + 0, now)
        end
        hold.lapsed = true
        holds.put(self, id, hold, now + LATE_SETTLE, holds.SHORTEST_LIFE)
      else
        holds.delete(self, id, hold)
      end
    end
  end
end

return lapses
