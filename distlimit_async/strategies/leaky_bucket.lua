-- The twin of leaky_bucket.py. State: stamp, lapse, life.
return function(limit, span)
  local function time_for(cost)
    return muldiv_up(cost, span, limit)
  end

  local bucket = { fields = 0 }

  function bucket.check(s, now, _, ahead)
    local wait = min(s[2] - now + time_for(ahead), CENTURY)
    return wait, wait > 0 and 0 or limit
  end

  function bucket.charge(s, now, cost)
    s[1], s[2] = now, now + min(s[2] - now + time_for(cost), CENTURY)
    return 0
  end

  function bucket.refund(s, now, cost)
    s[1], s[2] = now, max(now, s[2] - time_for(cost))
  end

  function bucket.settle(s, now, cost, receipt, held)
    local own = min(time_for(held), CENTURY)
    local unspent = min(own - time_for(held - cost), receipt[1] + own - now)
    s[1], s[2] = now, max(now, s[2] - max(unspent, 0))
  end

  return bucket
end
