-- Splits spend between the plan and credits. The plan pays first, as far as its tightest window has room.
local credits = require("lib.credits")
local server = require("lib.server")
local windows = require("lib.windows")

local paying = {}

local OVERDRAFT = "overdraft" -- among the payments, which are otherwise by grant

-- What a hold remembers: { ceilings (by window, as text or "none"), funded (its turn began with credits),
-- logged (one of the windows is rolling) }. A turn that is settling passes its `hold`.
function paying.terms(subject, hold)
  local account, ceilings = subject.credits, {}
  for _, window in ipairs(subject.windows) do
    if window.credits then
      ceilings[window.name] = window.usd and server.text(window.usd) or "none"
    end
  end
  local funded = account.live > account.overdraft
  if hold and hold.credit then
    funded = hold.credit.funded
  end
  return { ceilings = ceilings, funded = funded or nil, logged = subject.spec.credits_logged }
end

-- The plan's room, and whether a ceiling of 0 makes the product prepaid.
local function plan_room(subject, ceilings, now)
  local room, is_prepaid = math.huge, false
  for name, ceiling in pairs(ceilings) do
    local limit, window = tonumber(ceiling), windows.named(subject, name)
    if limit and window then
      local paid_by_plan = setmetatable({ credits = true }, { __index = window })
      room = math.min(room, math.max(0, limit - windows.kinds[window.kind].spent(subject, paid_by_plan, now)))
      is_prepaid = is_prepaid or limit == 0
    end
  end
  return room, is_prepaid
end

-- Returns what credits paid of `usd`, and the payments.
function paying.pay(subject, hold, usd, now)
  local account = subject.credits
  local room, is_prepaid = plan_room(subject, hold.credit.ceilings, now)
  if usd <= room then
    return 0
  end
  local paid, payments = credits.take(account, usd - room, math.min(hold.began, now))
  if paid < usd - room and (hold.credit.funded or is_prepaid) then
    payments[OVERDRAFT] = usd - room - paid
    account.overdraft, paid = account.overdraft + payments[OVERDRAFT], usd - room
  end
  account.spent, account.is_changed = account.spent + paid, account.is_changed or paid > 0
  return paid, paid > 0 and payments or nil
end

local function give_back(account, digest, amount)
  local grant = credits.find(account, digest)
  if grant and grant.record.revoked then
    account.revoked = account.revoked + amount
  elseif grant then
    credits.adjust(account, grant, amount)
  end
  account.spent = account.spent - (grant and amount or 0) -- or else its owner was erased
end

-- The part of an overdraft that has since been repaid goes back to the grants that last repaid one.
local function give_back_overdraft(account, amount)
  local unpaid = math.min(amount, account.overdraft)
  account.overdraft, account.spent = account.overdraft - unpaid, account.spent - unpaid
  amount = amount - unpaid
  while amount > 0 and account.repayments > 0 do
    local field = "repaid:" .. server.text(account.repayments)
    local digest, repaid = string.match(redis.call("HGET", account.key, field), "(%S+) (.*)")
    local part = math.min(amount, repaid + 0)
    give_back(account, digest, part)
    amount = amount - part
    if part < repaid + 0 then
      redis.call("HSET", account.key, field, digest .. " " .. server.text(repaid - part))
    else
      redis.call("HDEL", account.key, field)
      account.repayments = account.repayments - 1
    end
  end
end

function paying.refund(account, payments)
  for digest, amount in pairs(payments) do
    if digest == OVERDRAFT then
      give_back_overdraft(account, amount)
    else
      give_back(account, digest, amount)
    end
  end
  account.is_changed = true
  credits.repay(account)
end

return paying
