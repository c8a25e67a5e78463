-- Stands in for lib.msgpack on fakeredis, which has no cmsgpack.
-- It reads what the client sends: text, integers, booleans, arrays and maps.
local decode

local function integer(data, at, size, negative)
  local value = 0
  for i = at, at + size - 1 do
    local byte = data:byte(i)
    value = value * 256 + (negative and 255 - byte or byte)
  end
  return negative and -value - 1 or value, at + size
end

local function text(data, length, at)
  return data:sub(at, at + length - 1), at + length
end

local function array(data, length, at)
  local items = {}
  for i = 1, length do
    items[i], at = decode(data, at)
  end
  return items, at
end

local function map(data, length, at)
  local items = {}
  for _ = 1, length do
    local key, after = decode(data, at)
    items[key], at = decode(data, after)
  end
  return items, at
end

function decode(data, at)
  local tag = data:byte(at)
  at = at + 1
  if tag < 0x80 then
    return tag, at
  elseif tag < 0x90 then
    return map(data, tag - 0x80, at)
  elseif tag < 0xa0 then
    return array(data, tag - 0x90, at)
  elseif tag < 0xc0 then
    return text(data, tag - 0xa0, at)
  elseif tag == 0xc2 or tag == 0xc3 then
    return tag == 0xc3, at
  elseif tag >= 0xe0 then
    return tag - 256, at
  elseif tag >= 0xde then
    return map(data, integer(data, at, 2 ^ (tag - 0xde + 1)))
  elseif tag >= 0xdc then
    return array(data, integer(data, at, 2 ^ (tag - 0xdc + 1)))
  elseif tag >= 0xd9 then
    return text(data, integer(data, at, 2 ^ (tag - 0xd9)))
  elseif tag >= 0xd0 and tag <= 0xd3 then
    return integer(data, at, 2 ^ (tag - 0xd0), data:byte(at) >= 0x80)
  elseif tag >= 0xcc and tag <= 0xcf then
    return integer(data, at, 2 ^ (tag - 0xcc))
  end
  error("msgpack type " .. tag .. " is not used in script arguments")
end

return function(data)
  return (decode(data, 1))
end
