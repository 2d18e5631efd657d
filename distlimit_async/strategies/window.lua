-- The twin of window.py. State: stamp, lapse, life, used.
local function counted_window(limit, span, closes)
  local window = { fields = 1 }

  function window.check(s, now, cost, ahead)
    local used = s[4]
    local left = limit - used - ahead
    if cost <= left then return 0, left end
    local further = floor(max(0, ahead + cost - max(limit - used, 0) - 1) / limit)
    return min((used > 0 and s[2] or closes(now)) - now + further * span, CENTURY), max(left, 0)
  end

  function window.charge(s, now, cost)
    if s[4] == 0 then s[2] = closes(now) end
    s[1], s[4] = now, min(s[4] + cost, MAX_USED)
    return max(limit - s[4], 0)
  end

  function window.refund(s, now, cost)
    s[1], s[4] = now, max(s[4] - cost, 0)
    if s[4] == 0 then s[2] = now end
  end

  return window
end
