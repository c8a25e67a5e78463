-- Bounds a long log. Deleting a slot moves its charges to the next, so they age out later:
-- by less than 1/1000 of their age.
local server = require("lib.server")

local thinning = {}

local SWEEP = 32 -- slots examined by one step
local call, match, text = redis.call, string.match, server.text

-- Sweeps a short stretch from `rank` on, and returns the rank at which to go on.
function thinning.step(log, size, rank)
  -- Start over when no whole stretch is left, or the sweep would trail a growing log's head forever.
  if not rank or rank + SWEEP + 2 > size then
    rank = 0
  end
  server.work = server.work + 0.5
  local members = call("ZRANGE", log.key, text(rank), text(rank + SWEEP + 1))
  local newest, dropped = log.head.at, {}
  local kept, candidate = match(members[1], "^[^:]*") + 0, match(members[2], "^[^:]*") + 0
  for i = 2, #members - 1 do
    local following = match(members[i + 1], "^[^:]*") + 0
    if (following - kept) * 1000 < newest - following then
      dropped[#dropped + 1] = members[i]
    else
      kept, rank = candidate, rank + 1
    end
    candidate = following
  end
  if dropped[1] then
    call("ZREM", log.key, unpack(dropped))
  end
  return rank
end

return thinning
