-- The twin of learned_rate.py and learning.py.
return function(initial, least, most, span)
  local RATE, PASSED, BUSY, AGE, TRUST, PATIENCE = 4, 5, 6, 7, 8, 9 -- in a state
  local TRIMMED_AT, SHUT_FOR, LAG, ERA, PROBE_AT = 10, 11, 12, 13, 14

  local function rate_of(s)
    return min(max(s[RATE] > 0 and s[RATE] or initial, least), most)
  end

  local function time_for(cost, rate)
    return ceil(min(cost * span * CALL / rate, CENTURY))
  end

  local function check(s, now, _, ahead)
    local wait = max(s[LAPSE] - KEPT_FOR - now, 0) + time_for(ahead, rate_of(s))
    return min(wait, CENTURY), wait > 0 and 0 or ceil(most / CALL)
  end

  local function growth(s)
    if s[PATIENCE] == 0 then return FASTEST / SECOND end
    local age = s[AGE] / s[PATIENCE]
    return min(REGROWTH / s[PATIENCE] * (1 + 2 * age * age * age), FASTEST / SECOND)
  end

  local function reopen(s)
    local rate = rate_of(s)
    s[BUSY] = min(s[BUSY] + s[SHUT_FOR], CENTURY)
    local through = s[PASSED] * span * CALL / s[BUSY]
    local lowest = rate * (s[AGE] > CALM and CALM / (CALM + s[SHUT_FOR]) or DEEPEST)
    s[RATE] = ceil(min(rate, max(through * MARGIN, lowest)))
    local kept = time_for(KEPT_CALLS, s[RATE])
    if s[AGE] > CALM and s[SHUT_FOR] < SECOND and s[BUSY] > kept then
      s[PASSED], s[BUSY] = floor(s[PASSED] * kept / s[BUSY]), kept
    end
    local remembered = min(max(floor(s[PATIENCE] * 0.75), 10 * s[SHUT_FOR]), MOST_PATIENCE)
    s[PATIENCE] = max(remembered, LEAST_PATIENCE, time_for(50, rate_of(s)))
    s[AGE], s[SHUT_FOR], s[PROBE_AT], s[ERA] = 0, 0, 0, s[ERA] + 1
  end

  local function charge(s, now, cost)
    if s[PROBE_AT] > 0 then reopen(s) end
    local rate, free_at = rate_of(s), s[LAPSE] - KEPT_FOR
    local step = time_for(cost, rate)
    if s[SHUT_FOR] > 0 then
      s[PROBE_AT], step = now, max(step, floor(1.25 * s[LAG]) + LEEWAY)
    else
      if s[RATE] > 0 and 4 * (now - free_at) <= step then
        rate = min(rate + ceil(rate * min(growth(s) * step, MOST_AT_ONCE)), most)
      end
      if s[BUSY] > max(MEMORY, 50 * step) then
        s[PASSED], s[BUSY] = s[PASSED] - floor(s[PASSED] / 8), s[BUSY] - floor(s[BUSY] / 8)
      end
      s[PASSED], s[BUSY] = min(s[PASSED] + cost, MAX_USED), min(s[BUSY] + step, CENTURY)
      s[AGE] = min(s[AGE] + step, CENTURY)
      s[TRUST] = min(s[TRUST] + 1, max(FULL_TRUST, floor(TRUSTED_FOR / max(step, MILLISECOND))))
    end
    s[STAMP], s[RATE] = now, rate
    s[LAPSE] = min(max(free_at, now) + step + KEPT_FOR, now + CENTURY)
    return 0
  end

  local twin = { fields = 11, check = check, charge = charge, rate = rate_of }
  if not adjusting then return twin end

  function twin.refund(s, now, cost)
    s[STAMP] = now
    if s[SHUT_FOR] > 0 then
      s[PROBE_AT] = 0
    elseif s[LAPSE] - KEPT_FOR > now then
      s[LAPSE] = max(s[LAPSE] - time_for(cost, rate_of(s)), now + KEPT_FOR)
    end
  end

  function twin.used(s, now)
    return min(ceil(max(s[LAPSE] - KEPT_FOR - now, 0) / time_for(1, rate_of(s))), MAX_USED)
  end

  local function shut(s, now, lag, pause, retry_after)
    pause = max(min(pause, LONGEST_PAUSE), LEAST_PAUSE, retry_after)
    s[LAPSE], s[PROBE_AT], s[LAG] = max(s[LAPSE], now + pause + KEPT_FOR), 0, min(lag, LONGEST_PAUSE)
    s[SHUT_FOR] = min(s[SHUT_FOR] + (s[SHUT_FOR] > 0 and lag or 0) + pause, CENTURY)
  end

  function twin.refused(s, now, cost, receipt, retry_after)
    local rate, lag = rate_of(s), now - receipt[STAMP]
    s[STAMP] = now
    if retry_after > 0 then s[LAPSE] = max(s[LAPSE], now + retry_after + KEPT_FOR) end
    if receipt[ERA] ~= s[ERA] then return end
    if receipt[PROBE_AT] > 0 and receipt[PROBE_AT] == s[PROBE_AT] then
      return shut(s, now, lag, max(floor(s[SHUT_FOR] / 2), time_for(1, rate)), retry_after)
    end
    s[PASSED] = max(s[PASSED] - cost, 0)
    if s[SHUT_FOR] > 0 then return end
    if s[TRUST] < DISTRUST or retry_after > 0 then
      s[RATE], s[TRUST] = ceil(rate * CUT), 0
      return shut(s, now, lag, 0, retry_after)
    end
    s[TRUST] = s[TRUST] - DISTRUST
    if receipt[STAMP] > s[TRIMMED_AT] + SECOND then
      s[RATE], s[TRIMMED_AT] = ceil(rate * TRIM), now
    end
  end

  return twin
end
