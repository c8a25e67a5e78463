#!lua flags=allow-oom
-- Changes a subject's settings, for good or until some time, and reads them. See lib/settings.lua.
local counters = require("lib.counters")
local receipts = require("lib.receipts")
local server = require("lib.server")
local settings = require("lib.settings")

local function change(hash, request, now)
  local temporary = counters.edit(hash, "")
  for field, stored in pairs(temporary) do
    if string.find(field, "^until/") and not settings.in_force(stored, now) then
      temporary[field] = nil
    end
  end
  for _, each in ipairs(request.changes) do
    local field, value = settings.temporary_field(each.group, each.name), each.value
    if request.ends then
      value = type(value) == "number" and server.text(value) or value or "default"
      temporary[field] = server.text(request.ends) .. " " .. value
    else
      temporary[field], counters.edit(hash, each.group)[each.name] = nil, value
    end
  end
  counters.save(hash)
  if redis.call("HLEN", hash.key) == 1 then -- only the format is left
    redis.call("DEL", hash.key)
  end
end

return function(call)
  local plan, request = call.plan, call.request
  counters.load(call.keys[call.base + plan.hash]) -- refuses a newer format
  local hash, status = counters.load(call.keys[call.base + plan.settings], true), receipts.status(call)
  if status == "expired" then
    return { status }
  elseif not status then
    call.feed = plan.feed and require("lib.feed").open(call)
    change(hash, request, call.now)
    receipts.add(call)
    if call.feed then
      require("lib.feed").add_change(call, "settings")
    end
  end
  return { "ok", redis.call("HGETALL", hash.key) }
end
