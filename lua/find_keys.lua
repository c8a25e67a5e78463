#!lua flags=no-writes
-- One step of a search for a subject's other keys. As a script, it runs on the shard that has them.
return function(call)
  local pattern = call.keys[call.base + call.plan.hash] .. ":*"
  local found = redis.pcall("SCAN", call.request.cursor, "MATCH", pattern, "COUNT", "2000")
  if found.err then
    return { "unavailable", found.err }
  end
  return { "ok", found[1], found[2] }
end
