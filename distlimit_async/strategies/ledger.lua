-- The twin of ledger.py, which explains the structure. The entries before the last are a Redis
-- list of "expiry total" or "expiry total shift", addressed from its end. Each function takes the
-- list's name. If Redis evicts the list, its entries count until the first one that is left expires.
local USED, SPREAD, TOTAL, FIRST, LAST, MENDED = 4, 5, 6, 7, 8, 9

-- Drops the entries before the first from the list.
local function trim(s, list)
  s.aged = nil
  if s[USED] == 0 or s[FIRST] == s[LAST] then
    command('DEL', list)
  else
    command('LTRIM', list, format('%d', s[FIRST] - s[LAST]), '-1')
  end
end

local function append(s, list, expiry, cost)
  if s[USED] == 0 then -- The state need not be a fresh one: a renewal may just have emptied it.
    s[SPREAD], s[TOTAL], s[FIRST], s[LAST], s[MENDED] = 0, 0, 1, 1, 0
  elseif expiry > s[LAPSE] then
    local length = command('RPUSH', list, format('%d %d', s[LAPSE], s[TOTAL]))
    -- A list that had no live entries has no TTL, or that of an earlier generation.
    local ttl = time_to_live(expiry, length > 1 and s[FIRST] < s[LAST] and s[LAPSE])
    if ttl then command('PEXPIRE', list, ttl) end
    s[SPREAD], s[LAST] = s[SPREAD] + expiry - s[LAPSE], s[LAST] + 1
    -- Trimming also clears out the entries of an earlier generation.
    if length > s[LAST] - s[FIRST] then s.aged = true end
  end
  s[LAPSE], s[USED], s[TOTAL] = expiry, s[USED] + cost, (s[TOTAL] + cost) % WRAP
end

-- A call that fits, on a log in which nothing has expired, needs none of these functions.
local made
local function older_entries()
  if made then return made end

  local function lowest_bit(n)
    local bit = 1
    while n % (2 * bit) == 0 do bit = 2 * bit end
    return bit
  end

  local function position(s, entry)
    return format('%d', entry - s[LAST])
  end

  -- Returns an entry's expiry, total and shift; or 0, nil, 0 if it is lost.
  local function read(s, list, entry)
    local text = command('LINDEX', list, position(s, entry))
    if not text then return 0, nil, 0 end
    local expiry, total, shift = string.match(text, '^(%d+) (%d+) ?(%d*)$')
    if not expiry then error({ damaged = list }) end
    return expiry + 0, total + 0, shift == '' and 0 or shift + 0
  end

  local function write_shift(s, list, entry, shift)
    local expiry, total = read(s, list, entry)
    if total then
      command('LSET', list, position(s, entry), format('%d %d %d', expiry, total, shift % WRAP))
    end
  end

  local function expiry_of(s, list, entry)
    if entry == s[LAST] then return s[LAPSE] end
    return (read(s, list, entry))
  end

  local function shift_of(s, list, entry)
    local sum = 0
    while entry <= s[MENDED] do
      local _, _, shift = read(s, list, entry)
      sum, entry = (sum + shift) % WRAP, entry + lowest_bit(entry)
    end
    return sum
  end

  local function after(s, list, entry)
    if entry == s[LAST] then return 0 end
    if entry < s[FIRST] then return s[USED] end
    local _, total = read(s, list, entry)
    return total and ((s[TOTAL] - total) % WRAP - shift_of(s, list, entry)) % WRAP or s[USED]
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

  local function leaving(s, list, usage, from)
    return find(s, function(entry) return after(s, list, entry) <= usage end, from or s[FIRST])
  end

  -- Moves `s` past its expired entries. They stay in the list until `trim`.
  local function age(s, list, now)
    local first_expiry = s[LAPSE]
    local first = find(s, function(entry)
      local expiry = read(s, list, entry)
      if expiry > now then first_expiry = expiry end
      return expiry > now
    end, s[FIRST] + 1)
    s[USED], s[SPREAD] = after(s, list, first - 1), s[LAPSE] - first_expiry
    s[FIRST], s.aged = first, true
  end

  local function drop_newest(s, list, now, cost)
    if cost >= s[USED] then
      s[LAPSE], s[USED], s.aged = now, 0, true
      return
    end
    -- Mostly it is the newest entry alone that goes, which needs no search from the start.
    local is_near = s[LAST] - 2 >= s[FIRST] and after(s, list, s[LAST] - 2) > cost
    local last = leaving(s, list, cost, is_near and s[LAST] - 1)
    if last < s[LAST] then
      if s[MENDED] >= last then
        local entry = last - 1
        while entry >= s[FIRST] do
          write_shift(s, list, entry, shift_of(s, list, entry))
          entry = entry - lowest_bit(entry)
        end
        s[MENDED] = last - 1
      end
      local lapse = expiry_of(s, list, last)
      command('LTRIM', list, '0', position(s, last - 1))
      s[SPREAD], s[LAPSE], s[LAST] = s[SPREAD] + lapse - s[LAPSE], lapse, last
    end
    s[USED], s[TOTAL] = s[USED] - cost, (s[TOTAL] - cost) % WRAP
  end

  local function reduce(s, list, now, entry, cost)
    local size = after(s, list, entry - 1) - after(s, list, entry)
    if entry < s[LAST] then
      cost = min(cost, size)
      local earlier = entry - 1
      while earlier >= s[FIRST] do
        local _, _, shift = read(s, list, earlier)
        write_shift(s, list, earlier, shift + cost)
        earlier = earlier - lowest_bit(earlier)
      end
      s[MENDED], s[USED] = max(s[MENDED], entry - 1), s[USED] - cost
    elseif cost < size then
      s[USED], s[TOTAL] = s[USED] - cost, (s[TOTAL] - cost) % WRAP
    else
      drop_newest(s, list, now, size)
    end
  end

  made = {
    age = age, expiry_of = expiry_of, leaving = leaving, drop_newest = drop_newest, reduce = reduce,
  }
  return made
end
