-- A subject's windows, whatever their kinds. Each kind is a module in lib/windows, with:
--
--   spent(subject, window, now)                 usd, tokens, messages, charges of unknown cost, and
--                                               the window's counters (`state`) if it has periods
--   bounds(window, state, now)                  when it starts and ends, or false
--   wait(subject, window, state, unit, allowed, now)
--                                               ms until at most `allowed` counts, and whole periods more
--   enter(subject, window, now, messages)       a request arrives. Returns the terms that its turn must
--                                               keep to be booked later, if the window has periods
--   terms(subject, window, now)                 the same terms, with no request
--   book(subject, window, terms, amounts, began, at, now)
--   backfill(subject, window, amounts, at, now) books spend from the past, if the window still covers it
--   reset(subject, window, at, now)
--   of_shape(shape)                             a window, from the second half of its name
--
-- Rolling windows read the subject's log, which lib/booking.lua writes once for all of them.
local server = require("lib.server")

local windows = {}

local CALENDAR_UNITS = { day = true, week = true, month = true, quarter = true, year = true }

-- The module of each kind, by name. A kind that has none is an error.
local kinds = setmetatable({}, {
  __index = function(loaded, kind)
    loaded[kind] = require("lib.windows." .. kind)
    return loaded[kind]
  end,
})
windows.kinds = kinds

-- A hold may name a window that this replica lacks. Returns nil if this release lacks its kind too.
function windows.named(subject, name)
  local list = subject.windows
  for i = 1, #list do
    if list[i].name == name then
      return list[i]
    end
  end
  subject.has_foreign = true
  local shape = string.match(name, "/(.*)")
  local word = string.match(shape, "^[%l_]*")
  local kind = CALENDAR_UNITS[word] and "calendar" or word
  if pcall(require, "lib.windows." .. kind) then
    local window = kinds[kind].of_shape(shape)
    window.name, window.kind = name, kind
    return window
  end
end

-- The client knows the time zones and Redis the time, so the client sends several periods' bounds.
-- Ends the call if they miss `now`. A period that starts in the future was opened while the clock
-- was ahead, and its kind may move it back.
function windows.check_clock(subject, now)
  local list, groups = subject.windows, subject.hash.groups
  for i = 1, #list do
    local window = list[i]
    local bounds, state = window.bounds, groups[window.name]
    if bounds and (now < bounds[1] or now >= bounds[#bounds]) then
      server.stop("stale")
    elseif state and state.starts and state.starts > now then
      kinds[window.kind].catch_up(subject, window, state, now)
    end
  end
end

-- The terms of each window that has periods, by name. With `messages`, a request enters them.
function windows.terms(subject, now, messages)
  local periods, list = {}, subject.windows
  for i = 1, #list do
    local window = list[i]
    local kind = kinds[window.kind]
    periods[window.name] = (messages and kind.enter or kind.terms)(subject, window, now, messages)
  end
  return periods
end

local MILLISECONDS = { ms = 1, s = 1000, m = 60000, h = 3600000, d = 86400000 }

-- For kinds whose shape ends in a duration, such as "first_use-5h".
function windows.of_duration(shape)
  local count, unit = string.match(shape, "(%d+)(%l+)$")
  return { width = count * MILLISECONDS[unit] }
end

return windows
