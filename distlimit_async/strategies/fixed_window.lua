-- The twin of fixed_window.py. It follows window.lua.
return function(limit, span, aligned)
  return counted_window(limit, span, function(now)
    return now + span - aligned * (now % span)
  end)
end
