#!lua flags=no-writes
-- Lists the grants that have money left, in spending order.
local credits = require("lib.credits")

return function(call)
  local account, rows = credits.load(call, call.plan), {}
  for i, grant in ipairs(credits.between(account, call.now, "+inf")) do
    rows[i] = { redis.call("HGET", account.key, "grant:" .. grant.digest), grant.left }
  end
  return { "ok", rows }
end
