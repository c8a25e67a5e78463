-- A sequence that is quick to change at either end. Ranks count from 0.
local sequence = {}

function sequence.new()
  return { first = 1, size = 0 }
end

function sequence.at(self, rank)
  return self[self.first + rank]
end

function sequence.insert(self, rank, item)
  local first, size = self.first, self.size
  if rank < size - rank then
    for index = first, first + rank - 1 do
      self[index - 1] = self[index]
    end
    self.first = first - 1
  else
    for index = first + size - 1, first + rank, -1 do
      self[index + 1] = self[index]
    end
  end
  self[self.first + rank], self.size = item, size + 1
end

-- Removes the ranks from `start` up to, but not including, `stop`.
function sequence.remove(self, start, stop)
  local first, size, count = self.first, self.size, stop - start
  if count > 0 and start < size - stop then
    for index = first + stop - 1, first, -1 do
      self[index] = self[index - count]
    end
    self.first = first + count
  elseif count > 0 then
    for index = first + start, first + size - 1 do
      self[index] = self[index + count]
    end
  end
  self.size = size - count
end

-- The `start` and `stop` of a range as Redis takes it: inclusive, and from the end where negative.
function sequence.span(self, first, last)
  local size, start, stop = self.size, first + 0, last + 1
  start, stop = start < 0 and math.max(0, start + size) or start, stop <= 0 and stop + size or stop
  start = math.min(start, size)
  return start, math.max(start, math.min(stop, size))
end

return sequence
