-- The twin of lower.py, with the defaults that base.py gives a strategy.

local function used_of(count, s, at)
  local twin = count.limit[TWIN]
  if twin.used then return twin.used(s, at, count.list) end
  local capacity = amounts_of(count)
  local _, remaining = twin.check(s, at, 0, 0, count.list)
  return capacity - remaining
end

local function shortfall_of(count, reported, receipt)
  local twin, s, at, since = count.limit[TWIN], count.state, count.at, receipt[STAMP]
  if twin.shortfall then return twin.shortfall(s, at, reported, receipt, count.list) end
  local unseen = reported - used_of(count, receipt, since)
  if unseen > 0 then
    twin.charge(receipt, since, unseen)
  elseif unseen < 0 then
    twin.refund(receipt, since, -unseen)
  end
  return at < receipt[LAPSE] and used_of(count, receipt, at) - used_of(count, s, at) or 0
end

-- `receipt` is 0 if there is none.
local function lower(count, reported, tolerance, receipt)
  local twin, s, at = count.limit[TWIN], count.state, count.at
  local is_dated = receipt ~= 0 and receipt[STAMP] <= at
  if is_dated then receipt[LAPSE] = receipt[STAMP] + receipt[LAPSE] end
  local shortfall = is_dated and shortfall_of(count, reported, receipt)
    or reported - used_of(count, s, at)
  if shortfall <= tolerance then return { 0, false } end
  if is_dated and twin.backdate then
    twin.backdate(s, at, shortfall, receipt, count.list)
  else
    twin.charge(s, at, shortfall, count.list)
  end
  return { shortfall, save(count) }
end
