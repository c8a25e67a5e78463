-- Opens and closes the books of every subject in a call. `open` only reads.
--
-- KEYS: the first subject's receipts; then for each subject its hash, holds, leases, log and
--   returned set; then, if the first subject is the user (plan.home), its journal and settings.
-- plan: { subjects = { { windows, span, width?, lasting?, personal? } }, home?, exempt?, dedupe,
--   lease, journal_for?, journal_max?, min_remaining?, max_concurrent?, thresholds? }
-- window: { name, kind, width?, bounds?, carry?, shadow?, usd?, tokens?, messages? }, where a
--   ceiling of `false` is declared but absent for this person.
local counters = require("lib.counters")
local holds = require("lib.holds")
local journal = require("lib.journal")
local period = require("lib.period")
local rolling = require("lib.rolling")
local server = require("lib.server")
local spend = require("lib.spend")

local books = {}

local LONGEST_HOLD = 90 * 86400000

-- The client knows the time zone and Redis the time, so the client sends several periods' bounds.
local function find_period(window, now)
  local bounds = window.bounds
  for i = 2, #bounds do
    if bounds[i - 1] <= now and now < bounds[i] then
      window.starts, window.ends = bounds[i - 1], bounds[i]
      return true
    end
  end
  return false
end

local function apply_personal_limits(subject, settings)
  for _, window in ipairs(subject.windows) do
    for unit, limit in pairs(settings.groups[string.match(window.name, "^[^/]*")] or {}) do
      if window[unit] ~= nil then
        window[unit] = limit ~= "none" and limit
      end
    end
  end
end

-- Returns false if the calendar bounds do not cover `now`.
function books.open(keys, plan, id, now, writes_journal)
  local settings = plan.home and counters.load(keys[#keys])
  plan.blocked = settings and settings.root.blocked or 0
  for index, subject in ipairs(plan.subjects) do
    local first = index * 5 - 3
    subject.hash = counters.load(keys[first])
    subject.holds = holds.load(keys[first + 1], keys[first + 2], id, now)
    subject.turns_are_open = subject.holds.records > 0
    local sweeps = subject.holds.due[1]
    if subject.width or sweeps then
      rolling.load(subject, keys[first + 3], keys[first + 4])
    end
    if index == 1 and settings and (writes_journal or sweeps) then
      subject.journal = journal.load(keys[#keys - 1], plan)
    end
    if subject.personal and settings and settings.root.format and not plan.exempt then
      apply_personal_limits(subject, settings)
    end
    for _, window in ipairs(subject.windows) do
      if window.bounds and not find_period(window, now) then
        return false
      end
    end
  end
  return true
end

-- Returns whether any lease had lapsed.
function books.sweep(plan, own_id, now)
  local swept = false
  for _, subject in ipairs(plan.subjects) do
    if subject.holds.due[1] then
      spend.sweep(subject, own_id, now)
      swept = true
    end
  end
  return swept
end

-- Stores a live hold. It must last as long as anything could show its spend.
function books.hold(plan, subject, id, hold, now)
  local lasting = hold.spend and (subject.lasting or not plan.journal_for)
  local span = plan.lease + math.max(subject.span, plan.journal_for or 0, LONGEST_HOLD)
  holds.put(subject.holds, id, hold, now + plan.lease, not lasting and span or nil)
end

-- Drops ended periods that nothing refers to, such as those of a window that was removed.
local function tidy(subject, now)
  local lasting = false
  for name, group in pairs(subject.hash.groups) do
    if period.is_lasting(group) then
      lasting = true
    elseif group.ends and group.ends + server.SLACK < now and not subject.turns_are_open then
      counters.replace(subject.hash, name, nil)
    end
  end
  return lasting
end

-- With `extend`, the hash is written and kept even if no counter changed.
function books.close(plan, now, extend)
  for _, subject in ipairs(plan.subjects) do
    holds.save(subject.holds)
    if extend or subject.hash.before then
      local lasting = tidy(subject, now)
      counters.save_for(subject.hash, now, math.max(subject.span, rolling.width(subject)), lasting)
    end
  end
end

return books
