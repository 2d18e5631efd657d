-- The first step of admit.py: a call whose counts have no block, booking or queue is charged if
-- it fits them all. If it does not fit and will not wait, it is denied. All else is for admit.lua.
local TERMS, COSTS = 3, 3 -- within an entry; the cost for limit i is at COSTS + i

local reply, replied = { false, false }, 0
local calls_left -- of the entry
local states = {} -- by name: those of busy keys, which need then be decoded only once

-- Answers the entry's calls, up to the first that has to be judged. `read_key` and `other_key`
-- are the positions in KEYS of the next call's first key of each sort. `basis` is false if
-- no key should have an override.
local function take_outright(entry, read_key, other_key, basis)
  local KEYS, batch, limits, found, reply = KEYS, batch, limits, found, reply
  local costs, other_keys = entry + COSTS, batch[entry + OTHER_KEYS]
  repeat
    local fits, position = true, read_key
    for i = 1, WIDTH do
      local limit, key, cost = limits[i], KEYS[position], batch[costs + i]
      if cost == 0 or found[position + 1] or found[position + (STRIDE - 1)] then return end
      if found[read_key + i + (WIDTH * STRIDE - 1)] ~= (basis and basis[OFFER + i]) then return end
      local s = states[key] or read_count(limit, position)
      if s then
        if s[limit[SIZE] + 1] or s[STAMP] > now then return end
      elseif i > 1 and command('EXISTS', key) == 1 then
        error({ damaged = key }) -- which `write_count` would find only after the first charge
      end
      local lapse, list = s and s[LAPSE], limit[LIST]
      local is_live = lapse and lapse > now
      if not is_live then s = fresh_state(limit, now) end
      local wait, remaining = limit[TWIN].check(s, now, cost, 0, list and KEYS[other_key + list])
      if wait > 0 then fits = false end
      if is_live and (wait > 0 or written[key]) then states[key] = s end
      limit[STATE], limit[OLD_LAPSE], limit[WAIT], limit[REMAINING] = s, lapse, wait, remaining
      position = position + STRIDE
    end

    if fits then
      local last = replied
      for i = 1, WIDTH do
        local limit = limits[i]
        local s, list = limit[STATE], limit[LIST] and KEYS[other_key + limit[LIST]]
        local remaining = limit[TWIN].charge(s, now, batch[costs + i], list)
        local stamp, lapse = s[STAMP], s[LAPSE]
        local receipt = format(limit[FORMAT], stamp, lapse - stamp,
          unpack(s, GENERATION, limit[SIZE]))
        write_count(KEYS[read_key], receipt, lapse, limit[OLD_LAPSE])
        reply[last + 1] = remaining > 0 and remaining or 0
        last, read_key = last + 2, read_key + STRIDE
        reply[last] = receipt
      end
      replied, read_key = last, read_key + WIDTH
    elseif batch[entry + TERMS] == 0 then
      local answer = { DENIED, false, 0, 0, 0, false }
      for i = 1, WIDTH do
        local limit, at, rate = limits[i], 4 * i, limits[i][TWIN].rate
        answer[at - 1], answer[at] = limit[WAIT], limit[REMAINING]
        answer[at + 1], answer[at + 2] = limit[STATE][LAPSE] - now, rate and rate(limit[STATE]) or false
      end
      reply[replied + 1], reply[replied + 2] = JUDGED, answer
      replied, read_key = replied + 2, position + WIDTH
    else
      return
    end
    other_key, calls_left = other_key + other_keys, calls_left - 1
  until calls_left == 0
end
