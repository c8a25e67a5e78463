-- The Redis commands that the ledger's scripts use, on Lua's own tables, for `redislimits replay`.
--
-- Every value has a `size`, and its key goes when that is 0. `keyspace.now` is in epoch milliseconds.
local sequence = ...

local keyspace, commands = { now = 0 }, {}

local EMPTY = { first = 1, size = 0, fields = {}, scores = {} }
local values, key_count, next_sweep = {}, 0, 1000
local at = sequence.at

local function writable(key)
  if not values[key] then
    local value = sequence.new()
    value.fields, value.scores = {}, {}
    values[key], key_count = value, key_count + 1
  end
  return values[key]
end

local function delete(key)
  if not values[key] then
    return 0
  end
  values[key], key_count = nil, key_count - 1
  return 1
end

local function tidied(key, reply)
  if (values[key] or EMPTY).size == 0 then
    delete(key)
  end
  return reply
end

-- The scripts decide from stored times, so expiry only frees memory, and can be put off.
function keyspace.sweep()
  if key_count > next_sweep then
    for key, value in pairs(values) do
      if value.expiry and value.expiry < keyspace.now then
        delete(key)
      end
    end
    next_sweep = 2 * key_count + 1000
  end
end

function commands.DEL(key, other, ...)
  return delete(key) + (other and commands.DEL(other, ...) or 0)
end
commands.UNLINK = commands.DEL

function commands.EXISTS(key)
  return values[key] and 1 or 0
end

function commands.PEXPIRE(key, life, condition)
  local value, expiry = values[key], keyspace.now + life
  if not value or condition == "NX" and value.expiry
    or condition == "GT" and expiry <= (value.expiry or math.huge) then
    return 0
  end
  value.expiry = expiry
  return 1
end

function commands.PERSIST(key)
  if not (values[key] or EMPTY).expiry then
    return 0
  end
  values[key].expiry = nil
  return 1
end

function commands.PTTL(key)
  local value = values[key]
  return not value and -2 or value.expiry and math.max(0, value.expiry - keyspace.now) or -1
end

-- Hashes

function commands.HGET(key, field)
  return (values[key] or EMPTY).fields[field] or false
end

function commands.HMGET(key, ...)
  local fields, reply = (values[key] or EMPTY).fields, { ... }
  for i = 1, #reply do
    reply[i] = fields[reply[i]] or false
  end
  return reply
end

function commands.HGETALL(key)
  local reply, size = {}, 0
  for field, text in pairs((values[key] or EMPTY).fields) do
    reply[size + 1], reply[size + 2], size = field, text, size + 2
  end
  return reply
end

function commands.HLEN(key)
  return (values[key] or EMPTY).size
end

function commands.HSET(key, ...)
  local hash, words, added = writable(key), { ... }, 0
  for i = 1, #words, 2 do
    local field, text = words[i], words[i + 1]
    added = hash.fields[field] and added or added + 1
    hash.fields[field] = type(text) == "number" and string.format("%.17g", text) or text
  end
  hash.size = hash.size + added
  return added
end

function commands.HDEL(key, ...)
  local hash, removed = values[key] or EMPTY, 0
  for _, field in ipairs({ ... }) do
    if hash.fields[field] then
      hash.fields[field], hash.size, removed = nil, hash.size - 1, removed + 1
    end
  end
  return tidied(key, removed)
end

-- Lists

function commands.LPUSH(key, ...)
  local list = writable(key)
  for _, item in ipairs({ ... }) do
    sequence.insert(list, 0, item)
  end
  return list.size
end

function commands.LINDEX(key, rank)
  local list = values[key] or EMPTY
  return at(list, rank + (rank + 0 < 0 and list.size or 0)) or false
end

function commands.LTRIM(key, first, last)
  local list = values[key] or EMPTY
  local start, stop = sequence.span(list, first, last)
  sequence.remove(list, stop, list.size)
  sequence.remove(list, 0, start)
  return tidied(key, "OK")
end

function commands.RPOP(key)
  local item = commands.LINDEX(key, -1)
  commands.LTRIM(key, 0, -2)
  return item
end

-- Sorted sets: a sequence of members, with their `scores`

local INFINITIES = { ["-inf"] = -math.huge, ["+inf"] = math.huge, inf = math.huge }

local function score_of(text)
  return INFINITIES[text] or text + 0
end

-- How many members come before `member` with this score. "" is before all its equals, and nil after them.
local function rank_of(set, score, member)
  local scores, first, low, high = set.scores, set.first, 0, set.size
  while low < high do
    local middle = (low + high - (low + high) % 2) / 2
    local other = set[first + middle]
    if scores[other] < score or scores[other] == score and (not member or other < member) then
      low = middle + 1
    else
      high = middle
    end
  end
  return low
end

local function between(set, low, high)
  local above, below = string.match(low, "^%((.*)"), string.match(high, "^%((.*)")
  local start = rank_of(set, score_of(above or low), not above and "" or nil)
  return start, math.max(start, rank_of(set, score_of(below or high), below and ""))
end

local function remove(set, start, stop)
  for rank = start, stop - 1 do
    set.scores[at(set, rank)] = nil
  end
  sequence.remove(set, start, stop)
  return stop - start
end

local function discard(set, member)
  local rank = set.scores[member] and rank_of(set, set.scores[member], member)
  return rank and remove(set, rank, rank + 1) or 0
end

local function members(set, from, to, step, ...)
  local options, reply, with_scores = { ... }, {}, false
  for i, option in ipairs(options) do
    with_scores = with_scores or option == "WITHSCORES"
    if option == "LIMIT" then
      from = from + step * options[i + 1]
      to = step * math.min(step * to, step * from + options[i + 2] - 1)
    end
  end
  for rank = from, to, step do
    local member = at(set, rank)
    reply[#reply + 1] = member
    reply[#reply + 1] = with_scores and string.format("%.17g", set.scores[member]) or nil
  end
  return reply
end

function commands.ZADD(key, ...)
  local set, words, added = writable(key), { ... }, 0
  for i = 1, #words, 2 do
    local score, member = score_of(words[i]), words[i + 1]
    added = added + 1 - discard(set, member)
    sequence.insert(set, rank_of(set, score, member), member)
    set.scores[member] = score
  end
  return added
end

function commands.ZSCORE(key, member)
  local score = (values[key] or EMPTY).scores[member]
  return score and string.format("%.17g", score) or false
end

commands.ZCARD = commands.HLEN

function commands.ZCOUNT(key, low, high)
  local start, stop = between(values[key] or EMPTY, low, high)
  return stop - start
end

function commands.ZRANGE(key, first, last, ...)
  local set = values[key] or EMPTY
  local start, stop = sequence.span(set, first, last)
  return members(set, start, stop - 1, 1, ...)
end

function commands.ZRANGEBYSCORE(key, low, high, ...)
  local set = values[key] or EMPTY
  local start, stop = between(set, low, high)
  return members(set, start, stop - 1, 1, ...)
end

function commands.ZREVRANGEBYSCORE(key, high, low, ...)
  local set = values[key] or EMPTY
  local start, stop = between(set, low, high)
  return members(set, stop - 1, start, -1, ...)
end

function commands.ZREM(key, ...)
  local set, removed = values[key] or EMPTY, 0
  for _, member in ipairs({ ... }) do
    removed = removed + discard(set, member)
  end
  return tidied(key, removed)
end

function commands.ZREMRANGEBYRANK(key, first, last)
  local set = values[key] or EMPTY
  return tidied(key, remove(set, sequence.span(set, first, last)))
end

function commands.ZREMRANGEBYSCORE(key, low, high)
  local set = values[key] or EMPTY
  return tidied(key, remove(set, between(set, low, high)))
end

function keyspace.call(name, ...)
  return (commands[name] or error("the stand-in for Redis has no " .. name))(...)
end

return keyspace
