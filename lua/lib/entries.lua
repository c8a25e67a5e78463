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
