#!lua flags=allow-oom
-- Gives a group its next events from one stream: those left unacknowledged for too long, and then new ones.
--
-- Each call is a consumer of its own, "<time> <id>", so that the ledger's clock can tell when it is overdue.
-- The ids of the calls that fill one `batch` start with its own, so that none takes another's events.
-- The `groups` hash has how many of the stream's events each group has come past, as "past:<group>".
local feed = require("lib.feed")
local server = require("lib.server")

local redis_call, text = redis.call, server.text

local function named(pairs_list)
  local fields = {}
  for i = 1, #pairs_list, 2 do
    fields[pairs_list[i]] = pairs_list[i + 1]
  end
  return fields
end

local function claim(key, group, consumer, overdue, limit, events)
  local ids = {}
  for i, pending in ipairs(redis_call("XPENDING", key, group, "-", "+", text(limit - #events), overdue)) do
    ids[i] = pending[1]
  end
  local before, kept = #events, {}
  for _, event in ipairs(redis_call("XCLAIM", key, group, consumer, "0", unpack(ids))) do
    if event and event[2] then
      events[#events + 1], kept[event[1]] = event, true
    end
  end
  for _, id in ipairs(ids) do
    if not kept[id] then
      redis_call("XACK", key, group, id)
    end
  end
  return #events - before < #ids
end

-- Returns whether retention has dropped any of them, and whether any is left unacknowledged.
local function redeliver(call, key, consumer, events)
  local request, is_gap, is_pending = call.request, false, false
  for _, each in ipairs(redis_call("XINFO", "CONSUMERS", key, request.group)) do
    local other = named(each)
    local since, id = string.match(other.name, "^(%d+) (.*)")
    local waited = math.max(other.idle, since and call.now - since or 0)
    local is_overdue = waited >= request.redeliver_after and string.match(id or "", "^%x*") ~= request.batch
    if other.pending == 0 then
      redis_call("XGROUP", "DELCONSUMER", key, request.group, other.name)
    elseif #events < request.limit and (is_overdue or id == request.id) then
      is_gap = claim(key, request.group, consumer, other.name, request.limit, events) or is_gap
    end
    is_pending = is_pending or other.pending > 0
  end
  return is_gap, is_pending
end

local function as_json(events)
  local rows = {}
  for i, event in ipairs(events) do
    local fields = named(event[2])
    rows[i] = '["' .. event[1] .. '",' .. cjson.encode(fields.id) .. ',"' .. fields.type .. '",' .. fields.at
      .. "," .. fields.about .. "," .. fields.data .. "]"
  end
  return "[" .. table.concat(rows, ",") .. "]"
end

return function(call)
  local plan, request, group = call.plan, call.request, call.request.group
  local key, groups_key = call.keys[call.base + plan.feed], call.keys[call.base + plan.groups]
  local stored = server.read("HMGET", groups_key, "past:" .. group, "gap:" .. group)
  if redis_call("EXISTS", key) == 0 then
    return { "ok", "[]", 0, false }
  end
  feed.keep(feed.open(call))
  local stream = named(redis_call("XINFO", "STREAM", key))
  local dropped, past = stream["entries-added"] - stream.length, stored[1] and stored[1] + 0
  local created = redis.pcall("XGROUP", "CREATE", key, group, "0")
  if not (type(created) == "table" and created.err) then
    past = request.is_new and dropped or 0
  elseif not string.find(tostring(created.err), "BUSYGROUP") then
    server.stop("unavailable", created.err)
  end

  local consumer, events = text(call.now) .. " " .. request.id, {}
  local is_gap, is_pending = redeliver(call, key, consumer, events)
  is_gap, past = is_gap or dropped > (past or dropped), math.max(past or 0, dropped)
  if #events < request.limit then
    local count = text(request.limit - #events)
    local read = redis_call("XREADGROUP", "GROUP", group, consumer, "COUNT", count, "STREAMS", key, ">") or {}
    read = type(read[1]) == "table" and read[1] or read -- fakeredis leaves out the outer list
    for _, event in ipairs(read[2] or {}) do
      events[#events + 1], past = event, past + 1
    end
  end
  redis_call("HSET", groups_key, "past:" .. group, text(past))
  if is_gap then -- kept for a retry of this call
    redis_call("HSET", groups_key, "gap:" .. group, request.id)
  end
  server.keep(groups_key, plan.feed_for + feed.IDLE_LIFE, true)
  local is_quiet = not (is_pending or events[1]) and past == stream["entries-added"]
  is_gap = is_gap or stored[2] == request.id
  return { "ok", as_json(events), is_gap and 1 or 0, is_quiet and stream["last-generated-id"] }
end
