-- The straight script: outright.lua for a call that comes alone, as most do.
--
-- It has no batch to read and no table of limits, and it returns before the general script has made
-- any of its functions. Whatever is unusual it leaves to that, with nothing written.
--
-- assembly.py writes out what stands between EACH_LIMIT and END_EACH once for every limit, with the
-- limit's number in place of NTH, and its sizes and positions in place of the names with ITS_.
local failure -- an error that came once the call was being charged, for the driver to report

if ARGV[LONE_CALL] ~= '' then
  local is_charging
  local ran, answer = pcall(function()
    local KEYS, call, at = KEYS, cjson.decode(ARGV[LONE_CALL]), 3
    local now, is_server_time, adjusting = call[1], call[1] < 0, false
    if is_server_time then
      local time = redis.call('TIME')
      now = time[1] * SECOND + time[2]
    end
    THE_HELPERS_AND_TWINS
    local found = redis.call('MGET', unpack(KEYS, 1, WIDTH * (STRIDE + 1)))
    local seed, fits, basis = nil, true, call[2] ~= PLAIN and call[2]
    if basis then
      if basis == UNCHECKED or basis[OFFER] or now >= basis[UNTIL] then return end
      local record = basis[RECORD]
      if record and record ~= (redis.call('MGET', KEYS[#KEYS])[1] or '') then return end
    end

    EACH_LIMIT
      local s_NTH, twin_NTH, cost_NTH, old_lapse_NTH, wait_NTH, remaining_NTH
      do
        local s, cost, last = found[ITS_COUNT], call[at], at + 1 + call[at + 1]
        if cost == 0 or found[ITS_COUNT + 1] or found[ITS_COUNT + (STRIDE - 1)] then return end
        if found[ITS_OVERRIDE] ~= (basis and basis[OFFER + NTH]) then return end
        if s then
          s = cjson.decode(s)
          if s[ITS_SIZE + 1] or s[STAMP] > now then return end
          for i = 1, ITS_SIZE do
            local number = s[i]
            if not (number >= 0 and number < EXACT) then return end
          end
          old_lapse_NTH = s[STAMP] + s[LAPSE]
          s[LAPSE] = old_lapse_NTH
        elseif NTH > 1 and redis.call('EXISTS', KEYS[ITS_COUNT]) == 1 then
          return
        end
        local twin = ITS_MAKER(unpack(call, at + 2, last))
        if not s or old_lapse_NTH <= now then
          if twin.from and (now < twin.from or now >= twin.till) then return end
          seed = (seed or string.match(ARGV[BATCH], '%d+')) + 1
          s = { now, now, seed % GENERATIONS, ITS_ZEROS }
        end
        wait_NTH, remaining_NTH = twin.check(s, now, cost, 0, ITS_LIST)
        if wait_NTH > 0 then fits = false end
        s_NTH, twin_NTH, cost_NTH, at = s, twin, cost, last + 1
      end
    END_EACH

    if not fits then
      if ARGV[FIRST_TERMS] then return end -- It may be willing to wait.
      return { JUDGED, { DENIED, false,
        EACH_LIMIT
          wait_NTH, remaining_NTH, s_NTH[LAPSE] - now, twin_NTH.rate and twin_NTH.rate(s_NTH) or false,
        END_EACH
      } }
    end

    is_charging = true
    EACH_LIMIT
      do
        local s = s_NTH
        remaining_NTH = twin_NTH.charge(s, now, cost_NTH, ITS_LIST)
        local stamp, lapse = s[STAMP], s[LAPSE]
        local ttl = time_to_live(lapse, old_lapse_NTH)
        s_NTH = format(ITS_FORMAT, stamp, lapse - stamp, ITS_LATER_FIELDS)
        if ttl then
          command('SET', KEYS[ITS_COUNT], s_NTH, 'PX', ttl, 'GET')
        else
          command('SET', KEYS[ITS_COUNT], s_NTH, 'KEEPTTL', 'GET')
        end
      end
    END_EACH
    return { EACH_LIMIT remaining_NTH > 0 and remaining_NTH or 0, s_NTH, END_EACH }
  end)
  if ran and answer then return answer end
  if not ran and is_charging then failure = answer end
end
