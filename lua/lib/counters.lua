-- A hash of named counters. The field "group:name" is hash.groups[group][name];
-- a field with no colon is in hash.root. Changes stay in memory until `save`.
local server = require("lib.server")

local counters = {}

local FORMAT = 1
local call, match, text = redis.call, string.match, server.text

function counters.load(key)
  local fields = server.read("HGETALL", key)
  local root = {}
  local groups = { [""] = root }
  for i = 1, #fields, 2 do
    local field, value = fields[i], fields[i + 1]
    local name, counter = match(field, "^([^:]*):(.*)")
    if name then
      local group = groups[name]
      if not group then
        group = {}
        groups[name] = group
      end
      group[counter] = tonumber(value) or value
    else
      root[field] = tonumber(value) or value
    end
  end
  if fields[1] and root.format ~= FORMAT then
    server.refuse(key, root.format
      and "has format " .. root.format .. ", but this release reads format " .. FORMAT .. ": upgrade it"
      or "has no format field, so it is not part of a ledger")
  end
  return { key = key, groups = groups, root = root }
end

-- Puts `group` in place of the one with this name; nil deletes it.
function counters.replace(hash, name, group)
  local before = hash.before
  if not before then
    before = {}
    hash.before = before
  end
  before[name] = before[name] or hash.groups[name] or {}
  hash.groups[name] = group
  if name == "" then
    hash.root = group
  end
  return group
end

-- The group, ready to be changed.
function counters.edit(hash, name)
  local group = hash.groups[name]
  if group and hash.before and hash.before[name] then
    return group
  end
  local copy = {}
  if group then
    for counter, value in pairs(group) do
      copy[counter] = value
    end
  end
  return counters.replace(hash, name, copy)
end

function counters.save(hash)
  if not hash.before then
    return
  end
  if not hash.root.format then
    counters.edit(hash, "").format = FORMAT
  end
  local set, n = {}, 0
  for name, before in pairs(hash.before) do
    local prefix, group = name == "" and "" or name .. ":", hash.groups[name] or {}
    for counter, value in pairs(group) do
      if value ~= before[counter] then
        set[n + 1], set[n + 2] = prefix .. counter, type(value) == "number" and text(value) or value
        n = n + 2
      end
    end
    for counter in pairs(before) do
      if not group[counter] then
        call("HDEL", hash.key, prefix .. counter)
      end
    end
  end
  for first = 1, n, 2000 do -- unpack takes fewer than 8,000 values
    call("HSET", hash.key, unpack(set, first, math.min(first + 1999, n)))
  end
end

-- Saves the hash and keeps it for `span` ms, or for good while `pinned`.
-- The stored expiry only grows, so replicas with shorter windows cannot cut it.
function counters.save_for(hash, now, span, pinned)
  local root = hash.root
  local due = now + span + server.SLACK / 2 > (root.expires or -math.huge)
  local changed = due or pinned ~= (root.pinned == 1)
  if changed then
    root = counters.edit(hash, "")
    root.expires = due and now + span + server.SLACK or root.expires
    root.pinned = pinned and 1 or nil
  end
  counters.save(hash)
  if changed and pinned then
    call("PERSIST", hash.key)
  elseif changed then
    call("PEXPIRE", hash.key, text(root.expires - now))
  end
end

return counters
