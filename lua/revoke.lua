#!lua flags=allow-oom
-- Removes what is left of a grant. An id that is not known yet can never be granted afterwards.
local credits = require("lib.credits")
local granting = require("lib.credits.granting")

return function(call)
  local account, is_known, grant = granting.open(call)
  if is_known and (not grant or grant.record.revoked) then
    return { "ok" }
  end

  local removed = 0
  granting.remember(call)
  if grant then
    local left = grant.left
    grant.record.revoked = true
    redis.call("HSET", account.key, "grant:" .. grant.digest, cjson.encode(grant.record))
    credits.adjust(account, grant, 0 - left)
    -- What had expired is only put out of reach of turns that began in time.
    local total = grant.expires > call.now and "revoked" or "expired"
    account[total], removed = account[total] + left, total == "revoked" and left or 0
    credits.save(account)
  end
  if call.feed then
    require("lib.feed").add_change(call, "revoke", cjson.encode({ id = call.request.label, usd = removed }))
  end
  return { "ok" }
end
