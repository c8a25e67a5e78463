-- Marks a threshold in its window's group, as "fired_<unit>_<share>" = "<until> <owner>".
-- The owner is the call that crossed it, so that a retry of that call reports it again.
local counters = require("lib.counters")
local period = require("lib.period")
local rolling = require("lib.rolling")
local server = require("lib.server")

local thresholds = {}

local UNITS = { "usd", "tokens", "messages" }

local function parse(mark)
  local expires, owner = string.match(mark or "", "^(%S+) (.*)")
  return tonumber(expires), owner
end

local function spent_in(subject, window, now)
  if window.kind == "rolling" then
    return { rolling.spent(subject, window, now) }, now - window.width, false
  end
  -- The stored period, which a late turn may have just filled, even if it has ended.
  local usd, tokens, messages, _, state = period.spent(subject, window)
  return { usd, tokens, messages }, state.starts or false, state.ends or false
end

local function claim(subject, window, field, owner, now)
  local expires, marked_by = parse((subject.hash.groups[window.name] or {})[field])
  if expires and (window.kind ~= "rolling" or now < expires) then
    return marked_by == owner
  end
  expires = window.kind == "rolling" and now + window.width or 0
  counters.edit(subject.hash, window.name)[field] = string.format("%d %s", expires, owner)
  return true
end

-- The events that `owner` must deliver: { window, unit, threshold, used, limit, starts, ends }.
function thresholds.cross(plan, owner, now)
  local events, position = {}, 0
  for _, subject in ipairs(plan.subjects) do
    for _, window in ipairs(subject.windows) do
      local spent, starts, ends = spent_in(subject, window, now)
      local is_stale = ends and ends + server.RENEWAL <= now -- so its marks may have expired
      for unit_index, unit in ipairs(UNITS) do
        local limit, used = window[unit], spent[unit_index]
        for index = 1, limit and limit > 0 and not is_stale and #plan.thresholds or 0 do
          local share = plan.thresholds[index]
          local field = "fired_" .. unit .. "_" .. share
          if used / limit >= share + 0 and claim(subject, window, field, owner, now) then
            events[#events + 1] = { position, unit_index, index - 1, used, limit, starts, ends }
          end
        end
      end
      position = position + 1
    end
  end
  return events
end

-- Re-arms what an undone call had marked: nobody delivered those events.
function thresholds.forget(subject, owner)
  for name, group in pairs(subject.hash.groups) do
    for field, mark in pairs(group) do
      if field:sub(1, 6) == "fired_" and select(2, parse(mark)) == owner then
        counters.edit(subject.hash, name)[field] = nil
      end
    end
  end
end

return thresholds
