-- A hash of named counters. The field "group:name" is hash.groups[group][name];
-- a field with no colon is in the group "". Changes stay in memory until `save`.
local server = require("lib.server")

local counters = {}

local call, match, text = redis.call, string.match, server.text

function counters.load(key)
  local fields = server.read("HGETALL", key)
  local groups = { [""] = {} }
  for i = 1, #fields, 2 do
    local name, counter = match(fields[i], "^([^:]*):(.*)")
    local group = groups[name or ""]
    if not group then
      group = {}
      groups[name] = group
    end
    group[counter or fields[i]] = tonumber(fields[i + 1]) or fields[i + 1]
  end
  local format = groups[""].format
  if fields[1] and format ~= server.FORMAT then
    server.refuse(key, format
      and "has format " .. format .. ", but this release reads format " .. server.FORMAT .. ": upgrade it"
      or "has no format field, so it is not part of a ledger")
  end
  return { key = key, groups = groups }
end

-- Puts `group` in place of the one with this name; nil deletes it.
function counters.replace(hash, name, group)
  hash.before = hash.before or {}
  hash.before[name] = hash.before[name] or hash.groups[name] or {}
  hash.groups[name] = group
  return group
end

-- The group, ready to be changed.
function counters.edit(hash, name)
  local group = hash.groups[name]
  if group and hash.before and hash.before[name] then
    return group
  end
  local copy = {}
  for counter, value in pairs(group or {}) do
    copy[counter] = value
  end
  return counters.replace(hash, name, copy)
end

function counters.save(hash)
  if hash.before and not hash.groups[""].format then
    counters.edit(hash, "").format = server.FORMAT
  end
  for name, before in pairs(hash.before or {}) do
    local prefix, group, set = name == "" and "" or name .. ":", hash.groups[name] or {}, {}
    for counter, value in pairs(group) do
      if value ~= before[counter] then
        set[#set + 1] = prefix .. counter
        set[#set + 1] = type(value) == "number" and text(value) or value
      end
    end
    if set[1] then
      call("HSET", hash.key, unpack(set))
    end
    for counter in pairs(before) do
      if not group[counter] then
        call("HDEL", hash.key, prefix .. counter)
      end
    end
  end
end

return counters
