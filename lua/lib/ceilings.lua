-- Whether a request fits under a window's ceilings.
local ceilings = {}

-- What must be left of each unit. Without a request, what any new turn would need.
function ceilings.need(plan, request)
  local usd, tokens = plan.min_remaining or 1, request and request.tokens or 0
  return {
    usd = request and request.usd > usd and request.usd or usd,
    tokens = tokens > 0 and tokens or 1,
    messages = not (request and request.no_message) and 1,
  }
end

function ceilings.fit(window, usd, tokens, messages, need)
  return window.shadow or not (
    window.usd and usd > window.usd - need.usd
    or window.tokens and tokens > window.tokens - need.tokens
    or window.messages and need.messages and messages > window.messages - need.messages
  )
end

-- The lesser of `left` and the dollars that this window has left, where either is known.
function ceilings.left(window, usd, left)
  local room = window.usd and not window.shadow and window.usd - usd
  return room and (room < 0 and 0 or left and left < room and left or room) or left
end

return ceilings
