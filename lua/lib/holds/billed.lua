-- What a turn's lapses have billed: { usd, tokens, unknown, usage?, parts? }. `parts` has the same for
-- each entry, so that a late settle books the rest to the right model.
local entries = require("lib.entries")

local billed = {}

local function copy(fields)
  local other = {}
  for name, value in pairs(fields or {}) do
    other[name] = value
  end
  return other
end

local function name_of(entry)
  return entry.kind .. "\n" .. (entry.model or "") .. "\n" .. (entry.provider or "")
end

local function counts_of(entry)
  local counts = copy(entry.usage)
  counts.usd, counts.tokens = entry.usd, entry.tokens
  return counts
end

function billed.add_to(sums, more)
  for name, amount in pairs(more) do
    sums[name] = (sums[name] or 0) + amount
  end
  return sums
end

function billed.add(self, list)
  local usd, tokens, unknown = entries.sum(list)
  billed.add_to(self, { usd = usd, tokens = tokens, unknown = unknown })
  self.parts = self.parts or {}
  for _, entry in ipairs(list) do
    self.usage = entry.usage and billed.add_to(self.usage or {}, entry.usage) or self.usage
    self.parts[name_of(entry)] = billed.add_to(self.parts[name_of(entry)] or {}, counts_of(entry))
  end
end

-- Takes from `counts` as much as is `left`, up to `most`, and uses that much of both up.
local function take(counts, left, most)
  for name, amount in pairs(counts) do
    local taken = math.min(amount, left[name] or 0, most and (most[name] or 0) or amount)
    counts[name], left[name] = amount - taken, (left[name] or 0) - taken
    if most then
      most[name] = (most[name] or 0) - taken
    end
  end
end

-- The part of a turn's entries that exceeds what was billed.
function billed.beyond(self, list)
  local left, parts, counts, rest = counts_of(self), {}, {}, {}
  for i, entry in ipairs(list) do
    local name = name_of(entry)
    counts[i], parts[name] = counts_of(entry), parts[name] or copy(self.parts and self.parts[name])
    take(counts[i], left, parts[name])
  end
  for i, entry in ipairs(list) do
    take(counts[i], left) -- an estimate may have been too high, or for another model
    local part = copy(entry)
    part.usd, part.tokens, part.usage = counts[i].usd, counts[i].tokens, entry.usage and {}
    for name in pairs(entry.usage or {}) do
      part.usage[name] = math.min(counts[i][name], part.tokens)
    end
    if part.usd > 0 or part.tokens > 0 or (part.cost_unknown and self.unknown == 0) then
      rest[#rest + 1] = part
    end
  end
  if rest[1] and select(3, entries.sum(list)) > select(3, entries.sum(rest)) then
    rest[1].cost_unknown = true -- the unpriced part may be what has grown, whichever entry is left
  end
  return rest
end

return billed
