-- The twin of sliding_window_counter.py. State: stamp, lapse, life, current, previous.
return function(limit, span)
  local function counts(s, now)
    local into = now % span
    if s[1] >= now - into then return s[4], s[5], span - into end
    return 0, s[4], span - into
  end

  local function left_of(current, previous, to_run)
    return limit - current - muldiv_up(previous, to_run, span)
  end

  local function hold(s, now, to_run, current, previous)
    local lasts = current > 0 and to_run + span or previous > 0 and to_run or 0
    s[1], s[2], s[4], s[5] = now, now + lasts, max(current, 0), max(previous, 0)
  end

  local counter = { fields = 2 }

  function counter.check(s, now, cost, ahead)
    local current, previous, to_run = counts(s, now)
    local left = left_of(current, previous, to_run) - ahead
    if cost <= left then return 0, left end
    local need = ahead + cost
    if current + need > limit then
      local served = min(ahead, max(limit - current, 0))
      local further = floor(max(need - served - 1, 0) / limit)
      need = need - served - further * limit
      current, previous = 0, further > 0 and limit or current + served
      to_run = to_run + (further + 1) * span
    end
    return min(to_run - muldiv(limit - current - need, span, previous), CENTURY), max(left, 0)
  end

  function counter.charge(s, now, cost)
    local current, previous, to_run = counts(s, now)
    current = min(current + cost, MAX_USED)
    s[1], s[2], s[4], s[5] = now, now + to_run + span, current, previous
    return max(left_of(current, previous, to_run), 0)
  end

  function counter.refund(s, now, cost)
    local current, previous, to_run = counts(s, now)
    hold(s, now, to_run, current - cost, previous - max(cost - current, 0))
  end

  function counter.settle(s, now, cost, receipt)
    local current, previous, to_run = counts(s, now)
    local opened = now + to_run - span
    if receipt[1] >= opened then
      current = current - cost
    elseif receipt[1] >= opened - span then
      previous = previous - cost
    end
    hold(s, now, to_run, current, previous)
  end

  return counter
end
