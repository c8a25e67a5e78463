-- Writes JSON: as cjson does, and for a script's result as Redis would answer with it.
local json = {}

local concat, format, type = table.concat, string.format, type

local function escaped(character)
  return format("\\u%04x", string.byte(character))
end

local function quoted(text)
  return '"' .. string.gsub(text, '[%z\1-\31"\\]', escaped) .. '"'
end

local function array(items, write)
  local parts = {}
  for i, item in ipairs(items) do
    parts[i] = write(item)
  end
  return "[" .. concat(parts, ",") .. "]"
end

function json.encode(value)
  local kind = type(value)
  if kind ~= "table" then
    return kind == "string" and quoted(value) or tostring(value)
  elseif value[1] ~= nil then
    return array(value, json.encode)
  end
  local parts = {}
  for name, field in pairs(value) do
    parts[#parts + 1] = quoted(name) .. ":" .. json.encode(field)
  end
  return "{" .. concat(parts, ",") .. "}"
end

function json.reply(value)
  local kind = type(value)
  if kind == "number" then
    return value == 0 and "0" or format("%d", value)
  elseif kind == "table" then
    return array(value, json.reply)
  end
  return kind == "string" and quoted(value) or value and "1" or "null"
end

return json
