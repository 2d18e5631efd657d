-- The twin of sliding_window_log.py. It follows ledger.lua.
return function(limit, span, segments)
  -- Leaves out the entries that have expired, and returns the usage.
  local function age(s, list, now)
    if s[USED] > 0 and s[LAPSE] - s[SPREAD] <= now then older_entries().age(s, list, now) end
    return s[USED]
  end

  local function check(s, now, cost, ahead, list)
    age(s, list, now)
    local left, need = limit - s[USED] - ahead, ahead + cost
    if cost <= left then return 0, left end
    local further = floor(max(need - 1, 0) / limit)
    local room, wait = limit - (need - further * limit), 0
    if s[USED] > room then
      local entries = older_entries()
      wait = entries.expiry_of(s, list, entries.leaving(s, list, room)) - now
    end
    return min(wait + further * span, CENTURY), max(left, 0)
  end

  local function charge(s, now, cost, list)
    age(s, list, now)
    local expiry = now + span
    if segments > 0 then
      local into = now % span
      expiry = expiry + muldiv_up(muldiv_up(into, segments, span), span, segments) - into
    end
    if cost > MAX_USED - s[USED] then cost = MAX_USED - s[USED] end
    if cost > 0 then append(s, list, expiry, cost) end
    if s.aged then trim(s, list) end
    s[STAMP] = now
    return s[USED] < limit and limit - s[USED] or 0
  end

  local log = { fields = 6, has_list = true, check = check, charge = charge, age = age }
  if not adjusting then return log end

  function log.refund(s, now, cost, list)
    age(s, list, now)
    older_entries().drop_newest(s, list, now, cost)
    if s.aged then trim(s, list) end
    s[STAMP] = now
  end

  function log.settle(s, now, cost, receipt, held, list)
    local used, entry = age(s, list, now), receipt[LAST]
    local is_unchanged = used == receipt[USED] and s[TOTAL] == receipt[TOTAL]
      and s[LAST] == entry and s[LAPSE] == receipt[LAPSE]
    if is_unchanged and cost < held and held <= used and used < MAX_USED then
      s[USED], s[TOTAL] = used - cost, (s[TOTAL] - cost) % WRAP
    elseif s[FIRST] <= entry and entry <= s[LAST]
      and older_entries().expiry_of(s, list, entry) == receipt[LAPSE] then
      older_entries().reduce(s, list, now, entry, cost)
    end
    if s.aged then trim(s, list) end
    s[STAMP] = now
  end

  function log.used(s, now, list)
    return age(s, list, now)
  end

  function log.shortfall(s, now, reported, receipt, list)
    if receipt[LAPSE] <= now then return 0 end
    local used, gone = log.used(s, now, list), 0
    if receipt[LAPSE] - receipt[SPREAD] <= now then
      gone = receipt[USED]
      if receipt[GENERATION] == s[GENERATION] then
        gone = min(gone, ((s[TOTAL] - used) - (receipt[TOTAL] - receipt[USED])) % WRAP)
      end
    end
    return reported - gone - used
  end

  function log.backdate(s, now, cost, receipt, list)
    age(s, list, now)
    local expiry = s[USED] > 0 and max(s[LAPSE], receipt[LAPSE]) or receipt[LAPSE]
    append(s, list, expiry, min(cost, MAX_USED - s[USED]))
    if s.aged then trim(s, list) end
    s[STAMP] = now
  end

  return log
end
