-- Ids of writes that have been applied, in a sorted set scored by when each may be forgotten.
--
-- A receipt outlasts its request's `deadline`, after which the client no longer retries. Each try is
-- valid for a much shorter time, so a client that has had its answer can soon have the receipt deleted.
local batch = require("lib.batch")
local server = require("lib.server")

local receipts = {}

local PRUNE = 200
local redis_call, text = redis.call, server.text

local function save(self, now)
  local key, added = self.key, self.added
  redis_call("ZADD", key, unpack(added))
  local life = text(self.latest - now + server.SLACK)
  if redis_call("PEXPIRE", key, life, "GT") == 0 then
    redis_call("PEXPIRE", key, life, "NX")
  end
  local old = redis_call("ZCOUNT", key, "-inf", text(now))
  if old > 0 then
    redis_call("ZREMRANGEBYRANK", key, "0", text(math.min(old, PRUNE) - 1))
  end
end

-- "done" if the write was applied. "expired" if this try came too late to be applied. Otherwise nil.
function receipts.status(call)
  local request, key = call.request, call.keys[call.base + call.plan.receipts]
  local id, self = request.receipt or request.id, call.shared[key]
  local expires = self and self.expiries[id] or server.read("ZSCORE", key, id)
  local late = call.now >= request.deadline or call.now >= call.by
  if expires and (late or expires + 0 > call.now) then
    return "done", expires
  end
  return late and "expired" or nil
end

-- Call `status` first. A `note` is kept for the answer to a retry.
function receipts.add(call, note)
  local request, key = call.request, call.keys[call.base + call.plan.receipts]
  local id, expires = request.receipt or request.id, math.max(call.now + call.plan.dedupe, request.deadline)
  local self = call.shared[key]
    or batch.share(call, key, { key = key, added = { nil, nil }, expiries = {}, latest = expires }, save)
  local added, score = self.added, text(expires)
  self.expiries[id], self.latest = score, math.max(self.latest, expires)
  added[#added + 1], added[#added + 2] = score, id
  if note then
    redis_call("ZADD", key, score, id .. " " .. note)
  end
  if request.forget then -- the client has had their answers, and no try of theirs can still apply
    redis_call("ZREM", key, unpack(request.forget))
  end
end

-- The note of a write that is done. `expires` is what `status` gave.
function receipts.note(call, expires)
  local prefix = (call.request.receipt or call.request.id) .. " "
  local key = call.keys[call.base + call.plan.receipts]
  for _, member in ipairs(redis_call("ZRANGEBYSCORE", key, expires, expires)) do
    if string.sub(member, 1, #prefix) == prefix then
      return string.sub(member, #prefix + 1)
    end
  end
end

return receipts
