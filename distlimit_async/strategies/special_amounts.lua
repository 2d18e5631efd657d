-- The twin of special_amounts.py, which puts the text of the counter's twin in it.
local make_counter = (function()
THE_COUNTER
end)()

return function(wait, room, longest, ...)
  local twin = make_counter(...)
  local check, charge = twin.check, twin.charge
  twin.is_unlimited, twin.rate = wait == 0, nil

  function twin.check(s, now, cost, _, list)
    if adjusting then check(s, now, 0, 0, list) end -- which ages a log that is being read
    return cost > 0 and wait or 0, room
  end

  function twin.charge(s, now, cost, list)
    charge(s, now, cost, list)
    s[LAPSE] = min(s[LAPSE], now + longest)
    return room
  end

  return twin
end
