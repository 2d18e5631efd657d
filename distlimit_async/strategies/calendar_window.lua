-- The twin of calendar_window.py. It follows window.lua. Redis knows no time zones, so it is
-- given the boundaries around the client's time, and says when they do not cover its own.
return function(limit, span, ...)
  local boundaries = { ... }
  local window = counted_window(limit, span, function(now)
    for i = 2, #boundaries do
      if now < boundaries[i] then return boundaries[i] end
    end
    return now + span -- only if the clock has stepped back by more than a window
  end)
  window.from, window.till = boundaries[1], boundaries[#boundaries] - SECOND
  return window
end
