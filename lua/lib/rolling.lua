-- Rolling windows. All those of one subject read the same log.
--
-- In the subject's hash, the group "log" has the widest window that any replica has asked for,
-- and a window's own group has its baseline: the running totals at its last reset.
-- A cancelled turn's message stays in the log, and its running number joins the `returned` set.
local counters = require("lib.counters")
local log = require("lib.log")
local server = require("lib.server")

local rolling = {}

local MOST_RETURNED = 25000
local LONGEST_REFUND = 1000 -- slots that a refund may rewrite
local NOTHING = {}
local call, max, text = redis.call, math.max, server.text

local function notes(subject)
  return subject.hash.groups.log or NOTHING
end

function rolling.load(subject, log_key, returned_key)
  subject.log, subject.returned_key = log.load(log_key), returned_key
end

-- Call before the first write of a script that may return a message.
function rolling.check_returned(subject)
  server.read("ZCARD", subject.returned_key)
end

function rolling.width(subject)
  return notes(subject).width or 0
end

local function messages_after(subject, number)
  local taken = subject.log.head.messages - number
  if taken > 0 and notes(subject).returned then
    return taken - server.read("ZCOUNT", subject.returned_key, "(" .. text(number), "+inf")
  end
  return taken
end

function rolling.spent(subject, window, now)
  local head, from = subject.log.head, log.upto(subject.log, now - window.width)
  local base = not log.is_empty(subject.log) and subject.hash.groups[window.name] or NOTHING
  return {
    usd = head.usd - max(from.usd, base.base_usd or 0),
    tokens = head.tokens - max(from.tokens, base.base_tokens or 0),
    messages = messages_after(subject, max(from.messages, base.base_messages or 0)),
    unknown = head.unknown - max(from.unknown, base.base_unknown or 0),
    starts = now - window.width,
  }
end

-- Milliseconds until at most `allowed` of `unit` is left in the window.
function rolling.wait(subject, window, unit, allowed, now)
  local head = subject.log.head
  local last = log.search(subject.log, function(slot)
    if unit == "messages" then
      return messages_after(subject, slot.messages) <= allowed
    end
    return head[unit] - slot[unit] <= allowed
  end)
  return last.at + window.width - now
end

-- The totals of a new log start from zero, so whatever referred to an expired one has to go.
local function forget_old_log(subject)
  for name, group in pairs(subject.hash.groups) do
    if group.base_usd then
      counters.replace(subject.hash, name, nil)
    end
  end
  if notes(subject).returned then
    call("DEL", subject.returned_key)
    counters.edit(subject.hash, "log").returned = nil
  end
end

-- Makes sure that no replica trims what a window of `width` still reads.
function rolling.widen(subject, width)
  if width > rolling.width(subject) then
    counters.edit(subject.hash, "log").width = width
    server.keep(subject.log.key, width, true)
  end
end

-- Returns the time of the slot, which is never before the newest: a clock can step back.
function rolling.add(subject, width, amounts, at, now)
  local self = subject.log
  local is_new = log.is_empty(self)
  if is_new then
    forget_old_log(subject)
  end
  rolling.widen(subject, width)
  width, at = rolling.width(subject), max(at, self.head.at)
  local grows = at > self.head.at
  log.add(self, at, amounts)
  if grows then
    server.keep(self.key, width, true)
  end
  if grows and not is_new then
    log.trim(self, now - width)
    local cursor = log.thin(self, notes(subject).cursor)
    if cursor then
      counters.edit(subject.hash, "log").cursor = cursor
    end
  end
  return at
end

-- Gives back the message with this running number.
function rolling.return_message(subject, number, began, now)
  local width, key = rolling.width(subject), subject.returned_key
  if began > now - width and number <= subject.log.head.messages then
    call("ZADD", key, text(number), text(number))
    call("ZREMRANGEBYRANK", key, "0", text(-MOST_RETURNED - 1))
    server.keep(key, width, true)
    counters.edit(subject.hash, "log").returned = 1
  end
end

-- Takes back negative `amounts` that were added at `at`. If that is not cheap and safe, they age out.
function rolling.refund(subject, amounts, at, now)
  local reset_since = (notes(subject).reset_at or -math.huge) >= at
  if at > now - rolling.width(subject) and not reset_since
    and call("ZCOUNT", subject.log.key, text(at), "+inf") <= LONGEST_REFUND then
    log.adjust(subject.log, at, amounts)
  end
end

function rolling.reset(subject, window, now)
  local head = subject.log.head
  counters.replace(subject.hash, window.name, {
    base_usd = head.usd, base_tokens = head.tokens,
    base_messages = head.messages, base_unknown = head.unknown,
  })
  counters.edit(subject.hash, "log").reset_at = max(now, head.at)
end

return rolling
