-- Rolling windows. All those of one subject read the same log.
--
-- In the subject's hash, the group "log" has the widest window that any replica has asked for,
-- and a window's own group has its baseline: the running totals at its last reset.
-- A cancelled turn's message stays in the log, and its running number joins the `returned` set.
-- "log:returned" is when that last happened.
local counters = require("lib.counters")
local log = require("lib.log")
local server = require("lib.server")

local rolling = {}

-- The messages that still count, of those after the one with this running number.
function rolling.messages_after(subject, number)
  local taken, notes = subject.log.head.messages - number, subject.hash.groups.log
  if taken > 0 and notes and notes.returned then
    return taken - redis.call("ZCOUNT", subject.returned_key, "(" .. server.text(number), "+inf")
  end
  return taken
end

-- Returns usd, tokens, messages and charges of unknown cost.
function rolling.spent(subject, window, now)
  local head, from = subject.log.head, log.upto(subject.log, now - window.width)
  local usd, tokens, messages, unknown = from.usd, from.tokens, from.messages, from.unknown
  local base = subject.hash.groups[window.name]
  if base and base.base_usd and head.member then
    usd, tokens = math.max(usd, base.base_usd), math.max(tokens, base.base_tokens)
    messages, unknown = math.max(messages, base.base_messages), math.max(unknown, base.base_unknown)
  end
  messages = rolling.messages_after(subject, messages)
  return head.usd - usd, head.tokens - tokens, messages, head.unknown - unknown
end

-- Makes sure that no replica trims what a window of `width` still reads. Returns the widest so far.
function rolling.widen(subject, width)
  local notes = subject.hash.groups.log
  if notes and notes.width and notes.width >= width then
    return notes.width
  end
  counters.edit(subject.hash, "log").width = width
  server.keep(subject.log.key, width, true)
  return width
end

-- The totals of a new log start from zero, so whatever referred to an expired one has to go.
local function forget_old_log(subject)
  for name, group in pairs(subject.hash.groups) do
    if group.base_usd then
      counters.replace(subject.hash, name, nil)
    end
  end
  if (subject.hash.groups.log or {}).returned then
    redis.call("DEL", subject.returned_key)
    counters.edit(subject.hash, "log").returned = nil
  end
end

-- Returns the time of the slot.
function rolling.add(subject, width, amounts, at, now)
  if not subject.log.head.member then
    forget_old_log(subject)
  end
  width = rolling.widen(subject, width)
  local slot_time, cursor = log.append(subject.log, amounts, at, now, width, subject.hash.groups.log.cursor)
  if cursor then
    counters.edit(subject.hash, "log").cursor = cursor
  end
  return slot_time
end

return rolling
