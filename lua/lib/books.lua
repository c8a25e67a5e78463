-- Opens and closes the books of every subject in a call. `open` only reads.
--
-- KEYS: the first subject's receipts; then for each subject its hash, holds, leases, log and
--   returned set; then, if the first subject is the user (plan.home), its journal and settings.
-- plan: { subjects = { { windows, span, width?, lasting?, limits_messages?, personal? } }, home?,
--   carries?, exempt?, dedupe, lease, journal_for?, journal_max?, min_remaining?, max_concurrent?,
--   thresholds? }
-- window: { name, kind, width?, bounds?, carry?, shadow?, usd?, tokens?, messages? }, where a
--   ceiling of `false` is declared but absent for this person.
local counters = require("lib.counters")
local holds = require("lib.holds")
local journal = require("lib.journal")
local log = require("lib.log")
local server = require("lib.server")

local books = {}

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

-- Returns false if the calendar bounds do not cover `now`. Sets plan.due if any lease has lapsed.
function books.open(keys, plan, request, now, writes_journal)
  local settings = plan.home and counters.load(keys[#keys])
  plan.blocked = settings and settings.groups[""].blocked or 0
  for index, subject in ipairs(plan.subjects) do
    local first = index * 5 - 3
    subject.hash = counters.load(keys[first])
    subject.holds, subject.due = holds.load(keys[first + 1], keys[first + 2], request.id, now)
    subject.turns_are_open, plan.due = subject.holds.records > 0, plan.due or subject.due
    if subject.width or subject.due or subject.holds.own then
      subject.log, subject.returned_key = log.load(keys[first + 3]), keys[first + 4]
      if request.cancel or (subject.hash.groups.log or {}).returned then
        server.read("ZSCORE", subject.returned_key, "0")
      end
    end
    if index == 1 and plan.home and (writes_journal or subject.due) then
      subject.journal = journal.load(keys[#keys - 1], plan)
    end
    if subject.personal and settings and settings.groups[""].format and not plan.exempt then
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

function books.sweep(plan, own_id, now)
  for _, subject in ipairs(plan.subjects) do
    if subject.due then
      require("lib.lapses").sweep(subject, own_id, now)
    end
  end
end

-- Saves every subject. With `extend`, its hash is kept on even if no counter changed.
-- If there is an `owner`, returns the threshold events that it must deliver.
function books.close(plan, now, owner, extend)
  local events = owner and plan.thresholds and require("lib.thresholds").cross(plan, owner, now)
  for _, subject in ipairs(plan.subjects) do
    if extend or subject.hash.before or subject.hash.groups[""].pinned then
      local retention, notes = require("lib.retention"), subject.hash.groups.log or {}
      local needed = now + math.max(subject.span, notes.width or 0)
      retention.save(subject.hash, now, needed, retention.tidy(subject, now))
    end
  end
  return events or false
end

return books
