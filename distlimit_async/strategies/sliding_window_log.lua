-- The twin of sliding_window_log.py. It follows ledger.lua.
-- State: stamp, lapse, life, used, spread, total, first, last, mended.
return function(limit, span, segments)
  local log = { fields = 6, has_list = true }

  function log.check(s, now, cost, ahead)
    age(s, now)
    local left, need = limit - s[USED] - ahead, ahead + cost
    if cost <= left then return 0, left end
    local further = floor(max(need - 1, 0) / limit)
    local room = limit - (need - further * limit)
    local wait = s[USED] > room and expiry_of(s, leaving(s, room)) - now or 0
    return min(wait + further * span, CENTURY), max(left, 0)
  end

  function log.charge(s, now, cost)
    age(s, now)
    local expiry = now + span
    if segments > 0 then
      local into = now % span
      expiry = expiry + muldiv_up(muldiv_up(into, segments, span), span, segments) - into
    end
    cost = min(cost, MAX_USED - s[USED])
    if cost > 0 then append(s, expiry, cost) end
    trim(s, now)
    return max(limit - s[USED], 0)
  end

  function log.refund(s, now, cost)
    age(s, now)
    drop_newest(s, now, cost)
    trim(s, now)
  end

  function log.settle(s, now, cost, receipt)
    age(s, now)
    local entry = receipt[LAST]
    if s[FIRST] <= entry and entry <= s[LAST] and expiry_of(s, entry) == receipt[LAPSE] then
      reduce(s, now, entry, cost)
    end
    trim(s, now)
  end

  return log
end
