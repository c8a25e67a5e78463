-- Gives back what was taken for a turn that never reached the model.
local backdating = require("lib.backdating")
local counters = require("lib.counters")
local journal = require("lib.journal")
local period = require("lib.period")
local server = require("lib.server")
local spend = require("lib.spend")

local refunds = {}

local MOST_RETURNED = 25000
local LONGEST_REFUND = 200 -- slots that a refund may rewrite
local call, text = redis.call, server.text

local function return_message(subject, hold, now)
  for name, terms in pairs(hold.periods) do
    local window = spend.window_named(subject, name)
    local state, covers = period.stored(subject, window, hold.began)
    if covers and state.resets == terms.resets and hold.began >= (state.starts or hold.began) then
      counters.edit(subject.hash, name).messages = math.max(0, (state.messages or 0) - 1)
    end
  end
  local notes, key = subject.hash.groups.log, subject.returned_key
  if hold.width and notes and notes.width and hold.began > now - notes.width
    and hold.message <= subject.log.head.messages then
    call("ZADD", key, text(hold.message), text(hold.message))
    call("ZREMRANGEBYRANK", key, "0", text(-MOST_RETURNED - 1))
    server.keep(key, notes.width, true)
    counters.edit(subject.hash, "log").returned = math.max(now, subject.log.head.at)
  end
end

-- Where that is not cheap, the amounts age out instead.
local function take_from_log(subject, billed, amounts)
  local key, at = subject.log.key, text(billed.at)
  if call("ZCOUNT", key, at, at) == 1 and call("ZCOUNT", key, at, "+inf") <= LONGEST_REFUND then
    backdating.adjust(subject.log, billed.at, amounts)
    for name, group in pairs(subject.hash.groups) do
      if group.base_usd and group.serial > billed.after then -- this baseline includes them
        local base = counters.edit(subject.hash, name)
        base.base_usd, base.base_tokens = base.base_usd + amounts.usd, base.base_tokens + amounts.tokens
        base.base_unknown = base.base_unknown + amounts.unknown
      end
    end
  end
end

local function return_estimate(subject, hold, id, now)
  local billed, notes = hold.billed, subject.hash.groups.log
  local amounts = { -- not -x, which would write a zero as -0
    usd = 0 - billed.usd, tokens = 0 - billed.tokens, messages = 0, unknown = 0 - billed.unknown,
  }
  for name, terms in pairs(hold.periods) do
    if terms.billed_after == ((subject.hash.groups[name] or {}).resets or 0) then
      period.book(subject, spend.window_named(subject, name), terms, amounts, hold.began, now)
    end
  end
  if hold.width and notes and notes.width and billed.at and billed.at > now - notes.width then
    take_from_log(subject, billed, amounts)
  end
  if subject.journal then
    local entry = { kind = "refund", usd = amounts.usd, tokens = amounts.tokens, estimated = true }
    journal.add(subject.journal, { entry }, id, hold.chat, now, now)
  end
end

-- Closes a first-use window that only an aborted admission had opened.
local function close_if_unused(subject, name, terms, began)
  local state = subject.hash.groups[name] or {}
  local used = (state.usd or 0) + (state.tokens or 0) + (state.unknown or 0) > 0
  if state.uses and not used and state.resets == terms.resets and state.starts <= began then
    state = counters.edit(subject.hash, name)
    state.uses = math.max(0, state.uses - 1)
    if state.uses + (state.messages or 0) == 0 and not require("lib.debt").is_involved(state) then
      state.starts, state.ends, state.uses = nil, nil, nil
      state.usd, state.tokens, state.messages, state.unknown = nil, nil, nil, nil
    end
  end
end

-- Call once the hold is deleted.
function refunds.undo(subject, hold, request, now)
  if hold.message then
    return_message(subject, hold, now)
  end
  if hold.billed and not request.spend[1] then
    return_estimate(subject, hold, request.id, now)
  end
  if request.abort then
    require("lib.thresholds").forget(subject, request.id .. "+")
    for name, terms in pairs(hold.periods) do
      close_if_unused(subject, name, terms, hold.began)
    end
  end
end

return refunds
