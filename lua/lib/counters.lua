-- A hash of named counters. The field "group:name" is hash.groups[group][name];
-- a field with no colon is in the group "". Changes stay in memory until `save`.
local server = require("lib.server")

local counters = {}

local MOST_NAMES = 5000
local call, match, text = redis.call, string.match, server.text
local pairs, tonumber = pairs, tonumber

-- Each field's group and name. A Function keeps them between calls.
local group_of, name_of, known = {}, {}, 0

local function learn(field)
  if known == MOST_NAMES then
    group_of, name_of, known = {}, {}, 0
  end
  local group, name = match(field, "^([^:]*):(.*)")
  group_of[field], name_of[field], known = group or "", name or field, known + 1
  return group or ""
end

-- With room for a period's usual counters: a table that has to grow is slow.
local function new_group()
  return { usd = nil, tokens = nil, messages = nil, starts = nil, ends = nil, since = nil, uses = nil }
end

-- `fields` is the reply to HGETALL.
function counters.parse(key, fields)
  local groups = { [""] = { format = nil, expires = nil, pinned = nil }, log = nil }
  for i = 1, #fields, 2 do
    local field, value = fields[i], fields[i + 1]
    local name = group_of[field] or learn(field)
    local group = groups[name]
    if not group then
      group = new_group()
      groups[name] = group
    end
    group[name_of[field]] = tonumber(value) or value
  end
  if fields[1] then
    server.check_format(key, groups[""].format)
  end
  return { key = key, groups = groups, before = nil }
end

function counters.load(key)
  return counters.parse(key, server.read("HGETALL", key))
end

-- Puts `group` in place of the one with this name; nil deletes it.
local function replace(hash, name, group)
  local before = hash.before or {}
  hash.before, before[name] = before, before[name] or hash.groups[name] or {}
  hash.groups[name] = group
  return group
end
counters.replace = replace

-- The group, ready to be changed.
function counters.edit(hash, name)
  local group = hash.groups[name]
  if group and hash.before and hash.before[name] then
    return group
  end
  local copy = new_group()
  for counter, value in pairs(group or copy) do
    copy[counter] = value
  end
  return replace(hash, name, copy)
end

function counters.save(hash)
  if not hash.before then
    return
  elseif not hash.groups[""].format then
    counters.edit(hash, "").format = server.FORMAT
  end
  local set, size = { nil, nil, nil, nil, nil, nil, nil, nil }, 0
  for name, before in pairs(hash.before) do
    local prefix, group = name == "" and "" or name .. ":", hash.groups[name] or {}
    for counter, value in pairs(group) do
      if value ~= before[counter] then
        set[size + 1], set[size + 2] = prefix .. counter, type(value) == "number" and text(value) or value
        size = size + 2
      end
    end
    for counter in pairs(before) do
      if not group[counter] then
        call("HDEL", hash.key, prefix .. counter)
      end
    end
  end
  for first = 1, size, 4000 do -- unpack fails at 8,000 values
    call("HSET", hash.key, unpack(set, first, math.min(size, first + 3999)))
  end
end

return counters
