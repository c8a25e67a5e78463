-- Entries are what a turn has spent, one for each kind, model and provider:
-- { kind, usd, tokens, model?, provider?, estimated?, cost_unknown?, usage? }
local entries = {}

-- Returns usd, tokens, and 1 if any cost is unknown.
function entries.sum(list)
  local usd, tokens, unknown = 0, 0, 0
  for i = 1, #list do
    local entry = list[i]
    usd, tokens, unknown = usd + entry.usd, tokens + entry.tokens, entry.cost_unknown and 1 or unknown
  end
  return usd, tokens, unknown
end

local function copy(fields)
  local other = {}
  for name, value in pairs(fields) do
    other[name] = value
  end
  return other
end

-- What is left of `amount` once `billed[name]` is taken from it. That much of `billed` is used up.
local function less(amount, billed, name)
  local taken = math.min(amount, billed[name] or 0)
  billed[name] = (billed[name] or 0) - taken
  return amount - taken
end

-- The part of a turn's entries that exceeds what its lapses have billed.
function entries.beyond(list, billed)
  local left, usage_left, rest = copy(billed), copy(billed.usage or {}), {}
  for _, entry in ipairs(list) do
    local part = copy(entry)
    part.usd, part.tokens = less(entry.usd, left, "usd"), less(entry.tokens, left, "tokens")
    part.usage = entry.usage and {}
    for name, tokens in pairs(entry.usage or {}) do
      part.usage[name] = math.min(less(tokens, usage_left, name), part.tokens)
    end
    if part.usd > 0 or part.tokens > 0 or (part.cost_unknown and billed.unknown == 0) then
      rest[#rest + 1] = part
    end
  end
  if rest[1] and select(3, entries.sum(list)) > select(3, entries.sum(rest)) then
    rest[1].cost_unknown = true -- the unpriced part may be what has grown, whichever entry is left
  end
  return rest
end

-- Notes on each entry what credits paid of it, or that this is not known. The plan paid for the first.
function entries.mark_credit(list, credit)
  for i = #list, 1, -1 do
    local entry = list[i]
    local part = credit and math.min(credit, math.abs(entry.usd))
    entry.credit = part and part > 0 and (entry.usd < 0 and -part or part) or nil
    entry.credit_unknown = not credit and entry.usd ~= 0 or nil
    credit = credit and credit - part
  end
end

return entries
