-- The twin of token_bucket.py, which explains the fields and the reasoning.
-- State: stamp, lapse, life, used, credit, total.
return function(burst, span, speed, step, most, stepwise)
  -- The tokens that have come back since `s` was written, and the credit left over.
  local function refill(s, now)
    local steps, credit = muldiv(now - s[1], speed, span)
    credit = credit + s[5]
    if credit >= span then return (steps + 1) * step, credit - span end
    return steps * step, credit
  end

  local function refilled(s, now)
    local tokens, credit = refill(s, now)
    if tokens >= s[4] then return 0, 0 end
    return s[4] - tokens, credit
  end

  local function time_for(tokens, credit)
    local time, rest = muldiv(step == 1 and tokens or ceil(tokens / step), span, speed)
    return time + ceil((rest - credit) / speed)
  end

  local function hold(s, now, used, credit)
    if used <= 0 then
      s[1], s[2], s[4], s[5] = now, now, 0, 0
    else
      s[1], s[2], s[4], s[5] = now, min(s[2], now + time_for(used, credit)), used, credit
    end
  end

  local bucket = { fields = 3 }

  function bucket.check(s, now, cost, ahead)
    local used, credit = refilled(s, now)
    local left = burst - used - ahead
    if cost <= left then return 0, left end
    return min(time_for(cost - left, credit), ahead > 0 and CENTURY or s[2] - now), max(left, 0)
  end

  function bucket.charge(s, now, cost)
    local used, credit = refilled(s, now)
    used = used + cost
    if used > most then used = most end
    s[1], s[2], s[4], s[5] = now, now + time_for(used, credit), used, credit
    s[6] = (s[6] + cost) % WRAP
    return used < burst and burst - used or 0
  end

  function bucket.refund(s, now, cost)
    local used, credit = refilled(s, now)
    hold(s, now, used - cost, credit)
  end

  function bucket.settle(s, now, cost, receipt, held)
    local used, credit = refilled(s, now)
    local counts = max(held - refill(receipt, now), used - (s[6] - receipt[6]) % WRAP)
    if counts <= 0 then return end
    if cost >= counts and stepwise == 0 then credit = 0 end
    hold(s, now, used - min(cost, counts), credit)
  end

  return bucket
end
