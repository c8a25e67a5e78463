-- Admits and settles the ordinary turn faster, by reading only the counters that it needs.
--
-- A turn is ordinary if it fits, its periods are open, and nothing else is going on: no settings,
-- carry_overrun, lapsed lease, threshold, expiry to renew, or recent reset or returned message. For any
-- other, these functions return nil before they write, and the general path runs, with the same result.
local ceilings = require("lib.ceilings")
local holds = require("lib.holds")
local journal = require("lib.journal")
local log = require("lib.log")
local receipts = require("lib.receipts")
local server = require("lib.server")

local shortcut = {}

local call, read, text = redis.call, server.read, server.text
local NOTHING = { usd = 0, tokens = 0, messages = 0, unknown = 0 }
local MESSAGE = { usd = 0, tokens = 0, messages = 1, unknown = 0 }

local function open(subject, keys, first, id, now)
  local key = keys[first]
  local root = not subject.width and read("HMGET", key, "format", "expires", "pinned") or read("HMGET", key,
    "format", "expires", "pinned", "log:width", "log:cursor", "log:returned", "log:reset_at")
  local width = root[4] and root[4] + 0 or 0
  if root[1] ~= text(server.FORMAT) or (not root[3]) ~= (not subject.lasting)
    or root[2] - server.RENEWAL < now + (width > subject.span and width or subject.span) then
    return nil
  end
  if subject.width then
    local slots = log.load(keys[first + 3])
    if not slots.head.member or width < subject.width
      or root[6] and root[6] + 2 * width > now or root[7] and root[7] + 2 * width > now then
      return nil
    end
    subject.log, slots.width, slots.cursor = slots, width, root[5] and root[5] + 0
  end
  local held, due = holds.load(keys[first + 1], keys[first + 2], id, now)
  subject.key, subject.holds = key, held
  return not due and held
end

-- The start of a row as in lib/readings.lua, with `amounts` added, and the period's resets so far.
local function row_of(subject, window, amounts, began, now)
  local usd, tokens, messages, unknown, starts, ends, resets
  if window.kind == "rolling" then
    starts = now - window.width
    local head, from = subject.log.head, log.upto(subject.log, starts)
    usd, tokens = head.usd - from.usd, head.tokens - from.tokens
    messages, unknown = head.messages - from.messages, head.unknown - from.unknown
  else
    local name = window.name
    local got = call("HMGET", subject.key, name .. ":usd", name .. ":tokens", name .. ":messages",
      name .. ":unknown", name .. ":starts", name .. ":ends", name .. ":resets")
    usd, tokens, messages, unknown = got[1] or 0, got[2] or 0, got[3] or 0, got[4] or 0
    starts, ends, resets = got[5] and got[5] + 0, got[6] and got[6] + 0, got[7] and got[7] + 0 or nil
    if not (got[1] or got[2]) or window.kind ~= "total" and not (ends and starts <= began and now < ends) then
      return nil
    end
  end
  local row = {
    usd + amounts.usd, tokens + amounts.tokens, messages + amounts.messages, unknown + amounts.unknown,
    0, 0, starts, ends or false, window.usd or false, window.tokens or false, window.messages or false,
  }
  return row[1] + row[2] < 2 ^ 53 and row, resets
end

local function nears_threshold(plan, row)
  for unit = 1, 3 do
    if row[8 + unit] and row[unit] / row[8 + unit] >= plan.thresholds[1] + 0 then
      return true
    end
  end
end

local function book(subject, amounts, now)
  local windows = subject.windows
  for j = 1, #windows do
    local name, row = windows[j].name, windows[j].row
    if windows[j].kind ~= "rolling" and amounts == MESSAGE then
      call("HSET", subject.key, name .. ":messages", text(row[3]))
    elseif windows[j].kind ~= "rolling" then
      call("HSET", subject.key,
        name .. ":usd", text(row[1]), name .. ":tokens", text(row[2]), name .. ":messages", text(row[3]))
    end
  end
  if subject.width then
    local _, cursor = log.append(subject.log, amounts, now, now, subject.log.width, subject.log.cursor)
    if cursor then
      call("HSET", subject.key, "log:cursor", text(cursor))
    end
  end
end

function shortcut.admit(keys, plan, request, now)
  if request.refused or plan.carries or (plan.home and call("EXISTS", keys[#keys]) == 1) then
    return nil
  end
  local subjects, need, left = plan.subjects, ceilings.need(plan, request), false
  for i = 1, #subjects do
    local subject = subjects[i]
    local held = open(subject, keys, i * 5 - 3, request.id, now)
    if not held or held.own or (i == 1 and plan.home and held.running >= (plan.max_concurrent or 1 / 0)) then
      return nil
    end
    local windows, periods = subject.windows, {}
    local taken = subject.limits_messages and need.messages and MESSAGE or NOTHING
    for j = 1, #windows do
      local window = windows[j]
      local row, resets = row_of(subject, window, taken, now, now)
      local usd = row and row[1] + held.usd
      if not row or row[4] > 0 or (plan.thresholds and nears_threshold(plan, row))
        or not ceilings.fit(window, usd, row[2] + held.tokens, row[3] - taken.messages, need) then
        return nil
      end
      window.row, left = row, ceilings.left(window, usd, left)
      if window.kind ~= "rolling" then
        periods[window.name] = { resets = resets }
      end
    end
    subject.periods = periods
  end
  if receipts.status(keys[1], request, now) then
    return nil
  end

  for i = 1, #subjects do
    local subject, message = subjects[i], nil
    if subject.limits_messages and need.messages then
      book(subject, MESSAGE, now)
      message = subject.width and subject.log.head.messages or 1
    end
    holds.take(plan, subject, request, subject.periods, message, now)
  end
  return { "admitted", now, false, now, left, 0 }
end

function shortcut.settle(keys, plan, request, now)
  local usd, tokens, unknown = journal.sum(request.spend)
  local reads = plan.thresholds or not request.quiet
  if request.cancel or plan.carries or not request.began or usd + tokens == 0 or unknown > 0
    or (reads and plan.home and call("EXISTS", keys[#keys]) == 1) then
    return nil
  end
  local subjects, rows = plan.subjects, not request.quiet and {}
  local need = rows and ceilings.need(plan)
  for i = 1, #subjects do
    local subject = subjects[i]
    local held = open(subject, keys, i * 5 - 3, request.id, now)
    local hold = held and held.own
    if not hold or hold.lapsed or hold.billed or hold.width ~= subject.width then
      return nil
    end
    local windows, periods = subject.windows, hold.periods
    local messages = request.message and not hold.message and 1 or 0
    subject.amounts = { usd = usd, tokens = tokens, messages = messages, unknown = 0 }
    for j = 1, #windows do
      local window = windows[j]
      if reads or window.kind ~= "rolling" then
        local row, resets = row_of(subject, window, subject.amounts, hold.began, now)
        local terms = periods[window.name]
        if not row or (rows and not ceilings.fit(window, row[1], row[2], row[3], need))
          or (plan.thresholds and nears_threshold(plan, row))
          or (terms and (terms.resets ~= resets or terms.usd or terms.tokens))
          or (not terms and window.kind ~= "rolling") then
          return nil
        end
        window.row, periods[window.name] = row, nil
        if rows then
          row[5], row[6], rows[#rows + 1] = held.usd - hold.usd, held.tokens - (hold.tokens or 0), row
        end
      end
    end
    if next(periods) then -- the turn was admitted to windows that this replica lacks
      return nil
    end
  end
  local entries = plan.home and journal.load(keys[#keys - 1], plan)
  receipts.status(keys[1], request, now) -- only checks the key: a hold proves that its turn is open

  for i = 1, #subjects do
    local subject = subjects[i]
    holds.delete(subject.holds, request.id, subject.holds.own)
    book(subject, subject.amounts, now)
  end
  if entries then
    journal.add(entries, request.spend, request.id, request.chat, now, now)
  end
  receipts.add(keys[1], request, now, plan.dedupe)
  return { "ok", now, false, rows, 0 }
end

return shortcut
