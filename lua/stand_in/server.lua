-- Gives the ledger's library what Redis would, and returns the function that does an FCALL.
--
-- Python is quick at decoding and slow to call, so arguments come decoded and the reply goes as one text.
-- luacheck: globals redis cjson cmsgpack
local keyspace, json, decode_json = ...

local functions = {}

redis = {
  call = keyspace.call,
  pcall = keyspace.call,
  register_function = function(registered)
    functions[registered.function_name] = registered.callback
  end,
}
cjson = { encode = json.encode, decode = decode_json }
cmsgpack = {
  unpack = function(decoded)
    return decoded
  end,
}

return function(now, name, keys, ...)
  keyspace.now = now
  keyspace.sweep()
  return json.reply(functions[name](keys, { ... }))
end
