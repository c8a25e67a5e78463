#!lua flags=allow-oom
-- Says whether a group has read the feed before, and notes that it has once its streams are `joined`.
-- A stream that such a group has not joined is newer than the group, so all of its events are the group's.
local feed = require("lib.feed")
local server = require("lib.server")

return function(call)
  local key, field = call.keys[call.base + call.plan.groups], "joined:" .. call.request.group
  local is_known = server.read("HGET", key, field)
  if call.request.joined then
    redis.call("HSET", key, field, "1")
  end
  server.keep(key, call.plan.feed_for + feed.IDLE_LIFE, true)
  return { "ok", is_known and 1 or 0 }
end
