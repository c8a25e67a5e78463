-- Runs an operation for each call in a batch. Most batches have one call.
--
-- ARGV[1] is { calls = { request, ... }, by, now? }, and the other arguments are plans. A request names
-- its plan in `plan` unless that is the first, and the plan says how many of KEYS are the call's.
-- `by` is when this try stops being valid; see lib/receipts.lua.
-- The reply is the time, and then each call's answer. An answer starts with a status: the
-- operation's own, or "invalid", "unavailable" or "error" with a message, or "later" if the call
-- was not run. Every request and answer is described in redislimits/ledger/calls.py.
local decode = require("lib.msgpack")
local server = require("lib.server")

local batch = {}

local MOST_WORK = 20 -- once a batch has done this much upkeep, its other calls have to come again
local MOST_PLANS = 500

-- A Function keeps these between calls, so no call may change a plan.
local plans, plan_count = {}, 0

local function plan_of(packed)
  local plan = plans[packed]
  if not plan then
    if plan_count == MOST_PLANS then
      plans, plan_count = {}, 0
    end
    plan = decode(packed)
    plans[packed], plan_count = plan, plan_count + 1
  end
  return plan
end

local function failure(fault)
  if type(fault) ~= "table" then
    return { "error", tostring(fault) }
  end
  return { fault.status or "error", fault.why or fault.err }
end

-- Keeps `thing`, as loaded from `key`, for the other calls. `save(thing, now)` runs after the last.
function batch.share(call, key, thing, save)
  local saves, size = call.saves, call.saves.size
  call.shared[key], saves[size + 1], saves[size + 2], saves.size = thing, save, thing, size + 2
  return thing
end

-- The operation is given a `call`: its plan, its request, `now`, and its keys, which are
-- keys[base + position] for the positions that the plan names.
function batch.run(operation, keys, args)
  local given = decode(args[1])
  local now, requests = given.now or server.now(), given.calls
  local saves = { nil, nil, nil, nil, nil, nil, nil, nil, size = 0 }
  local answers, shared, base = { now, nil }, {}, 0
  server.work, server.runs = 0, server.runs + 1
  for i = 1, #requests do
    local request = requests[i]
    local plan = plan_of(args[1 + (request.plan or 1)])
    if server.work >= MOST_WORK then
      answers[i + 1] = { "later" }
    else
      local done, answer = pcall(operation, {
        plan = plan, request = request, now = now, keys = keys, base = base, shared = shared, saves = saves,
        by = given.by, has_own_clock = given.now,
      })
      answers[i + 1] = done and answer or failure(answer)
    end
    base = base + plan.keys
  end
  for i = 1, saves.size, 2 do
    saves[i](saves[i + 1], now)
  end
  return answers
end

return batch
