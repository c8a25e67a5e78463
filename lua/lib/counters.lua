-- A hash of named counters. The field "group:name" is hash.groups[group][name];
-- a field with no colon is in the group "". Changes stay in memory until `save`.
local server = require("lib.server")

local counters = {}

local MOST_FIELDS = 5000
local call, match, format = redis.call, string.match, string.format

-- Counters that are always numbers, and so need no test: that takes as long as reading them does.
local NUMBERS = {
  usd = true, tokens = true, messages = true, starts = true, ends = true, since = true, uses = true,
  expires = true, width = true, limit_usd = true, limit_tokens = true, pinned = true,
}

-- Each field's group and counter, which only a Function is around long enough to gain from.
local group_of, counter_of, known = {}, {}, 0

local function split(field)
  local name, counter = match(field, "^([^:]*):(.*)")
  if server.runs > 1 then
    if known == MOST_FIELDS then
      group_of, counter_of, known = {}, {}, 0
    end
    group_of[field], counter_of[field], known = name or "", counter or field, known + 1
  end
  return name or "", counter or field
end

-- `fields` is the reply to HGETALL. With `has_text`, any of them may be text.
-- The nils here make room: a table that has to grow is slow.
function counters.parse(key, fields, has_text)
  local root = { format = nil, expires = nil, pinned = nil }
  local groups = { [""] = root, log = nil, window = nil }
  for i = 1, #fields, 2 do
    local field, value = fields[i], fields[i + 1]
    local name, counter = group_of[field], counter_of[field]
    if not name then
      name, counter = split(field)
    end
    local group = groups[name]
    if not group then
      group = { usd = nil, tokens = nil, messages = nil, starts = nil, ends = nil }
      groups[name] = group
    end
    group[counter] = value == "1" and 1 or not has_text and NUMBERS[counter] and value + 0 or tonumber(value)
      or value
  end
  if root.format ~= server.FORMAT and fields[1] then
    server.refuse_format(key, root.format)
  end
  return { key = key, groups = groups, written = nil }
end

function counters.load(key, has_text)
  return counters.parse(key, server.read("HGETALL", key), has_text)
end

-- Puts `group` in place of the one with this name; nil deletes it.
function counters.replace(hash, name, group)
  local before = hash.before or {}
  hash.before, before[name] = before, before[name] or hash.groups[name] or {}
  hash.groups[name] = group
  return group
end

-- The group, ready to be changed in any way.
function counters.edit(hash, name)
  local group = hash.groups[name]
  if group and hash.before and hash.before[name] then
    return group
  end
  local copy = {}
  for counter, value in pairs(group or copy) do
    copy[counter] = value
  end
  return counters.replace(hash, name, copy)
end

local function write(hash, name, counter, value)
  local written = hash.written or { nil, nil, nil, nil, nil, nil, nil, nil, size = 0 }
  local size = written.size
  written[size + 1] = name == "" and counter or name .. ":" .. counter
  written[size + 2], written.size, hash.written = value, size + 2, written
end

-- Changes one number, which is much quicker than `edit`.
function counters.set(hash, name, counter, number)
  local group = hash.groups[name]
  if not group or hash.before and hash.before[name] then
    counters.edit(hash, name)[counter] = number
  elseif group[counter] ~= number then
    group[counter] = number
    write(hash, name, counter, format("%d", number))
  end
end

-- Notes what has changed in the groups that were edited, and returns the fields that have gone.
local function write_edits(hash)
  local deleted = {}
  if not hash.groups[""].format then
    counters.edit(hash, "").format = server.FORMAT
  end
  for name, before in pairs(hash.before) do
    local group = hash.groups[name] or {}
    for counter, value in pairs(group) do
      if value ~= before[counter] then
        write(hash, name, counter, type(value) == "number" and server.text(value) or value)
      end
    end
    for counter in pairs(before) do
      if not group[counter] then
        deleted[#deleted + 1] = name == "" and counter or name .. ":" .. counter
      end
    end
  end
  return deleted
end

function counters.save(hash)
  local deleted = hash.before and write_edits(hash)
  local size = hash.written and hash.written.size or 0
  for first = 1, size, 4000 do -- unpack fails at 8,000 values
    call("HSET", hash.key, unpack(hash.written, first, size < first + 4000 and size or first + 3999))
  end
  for i = 1, deleted and #deleted or 0 do
    call("HDEL", hash.key, deleted[i])
  end
end

return counters
