-- The twin of ledger.py, which explains the structure. The entries before the last are a Redis
-- list of "expiry total" or "expiry total shift", named by `s.list` and addressed from its end.
-- If Redis evicts the list, its entries count until the first one that is left expires.
local STAMP, LAPSE, USED, SPREAD, TOTAL, FIRST, LAST, MENDED = 1, 2, 4, 5, 6, 7, 8, 9

local function lowest_bit(n)
  local bit = 1
  while n % (2 * bit) == 0 do bit = 2 * bit end
  return bit
end

local function position(s, entry)
  return format('%d', entry - s[LAST])
end

-- Returns an entry's expiry, total and shift; or 0, nil, 0 if it is lost.
local function read(s, entry)
  local text = command('LINDEX', s.list, position(s, entry))
  if not text then return 0, nil, 0 end
  local expiry, total, shift = match(text, '^(%d+) (%d+) ?(%d*)$')
  if not expiry then damaged(s.list) end
  return expiry + 0, total + 0, shift == '' and 0 or shift + 0
end

local function write_shift(s, entry, shift)
  local expiry, total = read(s, entry)
  if total then
    command('LSET', s.list, position(s, entry), format('%d %d %d', expiry, total, shift % WRAP))
  end
end

local function expiry_of(s, entry)
  if entry == s[LAST] then return s[LAPSE] end
  return (read(s, entry))
end

local function shift_of(s, entry)
  local sum = 0
  while entry <= s[MENDED] do
    local _, _, shift = read(s, entry)
    sum, entry = (sum + shift) % WRAP, entry + lowest_bit(entry)
  end
  return sum
end

local function after(s, entry)
  if entry == s[LAST] then return 0 end
  if entry < s[FIRST] then return s[USED] end
  local _, total = read(s, entry)
  return total and ((s[TOTAL] - total) % WRAP - shift_of(s, entry)) % WRAP or s[USED]
end

-- Gallops before it bisects: the entry is usually near the start, and each look is a command.
local function find(s, reached, low)
  local high, stride = low, 1
  while high < s[LAST] and not reached(high) do
    low, high, stride = high + 1, min(high + stride, s[LAST]), stride * 4
  end
  while low < high do
    local middle = floor((low + high) / 2)
    if reached(middle) then high = middle else low = middle + 1 end
  end
  return low
end

local function leaving(s, usage)
  return find(s, function(entry) return after(s, entry) <= usage end, s[FIRST])
end

-- Moves `s` past its expired entries. They stay in the list until `trim`.
local function age(s, now)
  if s[USED] > 0 and s[LAPSE] - s[SPREAD] <= now then
    local first = find(s, function(entry) return expiry_of(s, entry) > now end, s[FIRST] + 1)
    s[USED], s[FIRST], s[SPREAD] = after(s, first - 1), first, s[LAPSE] - expiry_of(s, first)
    s.aged = true
  end
end

local function trim(s, now)
  s[STAMP] = now
  if not s.aged then return end
  s.aged = false
  if s[USED] == 0 or s[FIRST] == s[LAST] then
    command('DEL', s.list)
  else
    command('LTRIM', s.list, position(s, s[FIRST]), '-1')
  end
end

local function append(s, expiry, cost)
  if s[USED] == 0 then
    s[FIRST], s[LAST] = 1, 1
  elseif expiry > s[LAPSE] then
    local length = command('RPUSH', s.list, format('%d %d', s[LAPSE], s[TOTAL]))
    -- A list that had no live entries has no TTL, or that of an earlier life.
    if length == 1 or s[FIRST] == s[LAST] or not ttl_covers(s[LAPSE], expiry) then
      command('PEXPIRE', s.list, time_to_live(expiry))
    end
    s[SPREAD], s[LAST] = s[SPREAD] + expiry - s[LAPSE], s[LAST] + 1
    s.aged = length > s[LAST] - s[FIRST] -- which also clears out an earlier life's entries
  end
  s[LAPSE], s[USED], s[TOTAL] = expiry, s[USED] + cost, (s[TOTAL] + cost) % WRAP
end

local function drop_newest(s, now, cost)
  if cost >= s[USED] then
    s[LAPSE], s[USED], s.aged = now, 0, true
    return
  end
  local last = leaving(s, cost)
  if last < s[LAST] then
    if s[MENDED] >= last then
      local entry = last - 1
      while entry >= s[FIRST] do
        write_shift(s, entry, shift_of(s, entry))
        entry = entry - lowest_bit(entry)
      end
      s[MENDED] = last - 1
    end
    local lapse = expiry_of(s, last)
    command('LTRIM', s.list, '0', position(s, last - 1))
    s[SPREAD], s[LAPSE], s[LAST] = s[SPREAD] + lapse - s[LAPSE], lapse, last
  end
  s[USED], s[TOTAL] = s[USED] - cost, (s[TOTAL] - cost) % WRAP
end

local function reduce(s, now, entry, cost)
  cost = min(cost, after(s, entry - 1) - after(s, entry))
  if entry == s[LAST] then return drop_newest(s, now, cost) end
  local earlier = entry - 1
  while earlier >= s[FIRST] do
    local _, _, shift = read(s, earlier)
    write_shift(s, earlier, shift + cost)
    earlier = earlier - lowest_bit(earlier)
  end
  s[MENDED], s[USED] = max(s[MENDED], entry - 1), s[USED] - cost
end
