-- Books a request's spend from the past to one subject of a call that is open.
local booking = require("lib.booking")
local subjects = require("lib.subjects")

-- The request has `at`, and `began` if its turn began earlier.
return function(call, subject)
  local request, spend = call.request, subjects.share(call, subject).spend
  local at = math.min(request.at, call.now)
  local about = subject.spec.reports and request.about
  local turn = { began = request.began or at, chat = request.chat, about = about }
  if spend[1] then
    booking.backfill(call, subject, turn, {
      entries = spend, at = at, turn = request.label or request.id, event = request.id,
    })
  end
end
