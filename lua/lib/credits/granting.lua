-- What the operations on one grant share. The `grant_ids` hash has the digest of every id that was ever
-- granted or revoked, and outlasts even the erasure of its subject.
local credits = require("lib.credits")
local server = require("lib.server")

local granting = {}

-- Returns the account, whether the request's id is known, and its grant if there is one.
function granting.open(call)
  local plan, digest = call.plan, call.request.digest
  local account = credits.load(call, plan)
  local is_known = server.read("HGET", call.keys[call.base + plan.grant_ids], digest)
  call.feed = plan.feed and require("lib.feed").open(call)
  return account, is_known, credits.find(account, digest)
end

function granting.remember(call)
  redis.call("HSET", call.keys[call.base + call.plan.grant_ids], call.request.digest, "1")
end

-- A grant in an answer: its record, and what can still be spent of it.
function granting.row(account, grant)
  return { cjson.encode(grant.record), grant.expires > account.as_of and grant.left or 0 }
end

return granting
