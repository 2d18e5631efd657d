-- Runs a batch: the calls in order, each an atomic step, all at one instant.
local HOW_MANY, OTHER_KEYS, READ_KEYS, ENTRY_HEAD, CHANGE_SIZE = 1, 2, 3, 4, 5 -- within an entry

-- A server that is full or read-only still answers denials, so a probe begins with a write.
if batch[PROBE] == 1 then redis.call('SET', KEYS[#KEYS], '', 'PX', '1') end

local amounts -- the JSON of what the rules need to know of the limits
local woken -- the ids of the claims whose waiters should ask again
local adjust, judge, refusal
local entry = FIRST_ENTRY
local basis, is_checked = false, false -- of the calls that follow: see basis.py, the twin of this
local is_outdated, record = false, false -- whatever their overrides are; and the limiter's record
local read_key, other_key = 1, to_read + 1 -- the next call's first of each sort

while batch[entry] and not refusal do
  local verb = batch[entry]
  if verb == LIMITS then
    amounts, entry = batch[entry + 1], entry + 2
    for i = 1, WIDTH do
      local last = entry + batch[entry]
      local made, twin = pcall(limits[i][MAKE], unpack(batch, entry + 1, last))
      if not made then refusal = { err = 'ERR ' .. tostring(twin) } end
      limits[i][TWIN], entry = twin, last + 1
    end
  elseif verb == BASIS then
    basis, is_outdated, record = batch[entry + 1], false, false
    is_checked = basis ~= UNCHECKED
    basis = is_checked and basis ~= PLAIN and basis
    if basis and basis[RECORD] then
      local key, offer = KEYS[#KEYS - batch[PROBE] - batch[entry + 2]], basis[OFFER]
      record = redis.call('MGET', key)[1] or ''
      if offer and record == basis[RECORD] then
        local lasts = basis[OFFER_LASTS]
        local expiry = lasts < FOREVER and { 'PX', time_to_live(now + lasts) } or {}
        local stored = redis.pcall('SET', key, offer, unpack(expiry))
        record, refusal = offer, stored.err and stored
      end
      is_outdated = record ~= (offer or basis[RECORD])
    end
    is_outdated, entry = is_outdated or basis and now >= basis[UNTIL], entry + 3
  else
    local read_keys, other_keys, size = WIDTH * (STRIDE + 1), batch[entry + OTHER_KEYS], WIDTH
    calls_left = batch[entry + HOW_MANY]
    if verb == ADJUST then -- one call, of that many changes
      read_keys, size, calls_left = batch[entry + READ_KEYS], calls_left * CHANGE_SIZE, 1
    end
    if verb == ELSE and reply[replied - 1] == JUDGED and reply[replied][1] % 2 == DENIED then
      verb = TAKE
    elseif verb == ELSE then
      reply[replied + 1], reply[replied + 2], replied = SKIPPED, 0, replied + 2
      read_key, other_key, calls_left = read_key + read_keys, other_key + other_keys, 0
    end
    while calls_left > 0 do
      local ran, result = not failure, failure
      if verb == TAKE and ran and not is_outdated then
        local calls = calls_left
        ran, result = pcall(take_outright, entry, read_key, other_key, basis)
        calls = calls - calls_left
        read_key, other_key = read_key + calls * read_keys, other_key + calls * other_keys
        if calls_left == 0 then break end
      end
      if ran and is_checked then -- The overrides are the last keys that it reads.
        local keys, differs = verb == ADJUST and batch[entry + HOW_MANY] or WIDTH, is_outdated
        local before = read_key + read_keys - keys - 1
        for i = 1, keys do
          local index = verb == ADJUST and batch[entry + ENTRY_HEAD + (i - 1) * CHANGE_SIZE + 1] or i
          differs = differs or found[before + i] ~= (basis and basis[OFFER + index])
        end
        if differs then
          ran, result = false, { news = { now, record, unpack(found, before + 1, before + keys) } }
        end
      end
      -- Making the rules' functions takes longer than a whole outright call.
      if ran and verb == ADJUST then
        adjust = adjust or (function() THE_RULES_FOR_ADJUST end)()
        ran, result = pcall(adjust, entry)
      elseif ran then
        judge = judge or (function() THE_RULES_FOR_JUDGE end)()
        ran, result = pcall(judge, entry)
      end

      local kind = verb == ADJUST and ADJUSTED or JUDGED
      if not ran then
        if type(result) ~= 'table' then
          result = { damaged = decoding or KEYS[read_key], why = not decoding and tostring(result) }
        elseif result.refusal then
          refusal = result.refusal
          break
        end
        if result.news then
          kind, result = OUTDATED, result.news
        elseif result.out_of_date then
          kind, result = WRONG_DATES, result.out_of_date
        else
          kind, result = DAMAGED, { result.damaged or KEYS[read_key], result.why or false }
        end
        states, decoding = {}, nil
        for i = replied + 3, replied + 2 * WIDTH do reply[i] = nil end
      end
      reply[replied + 1], reply[replied + 2], replied = kind, result, replied + 2
      read_key, other_key, calls_left = read_key + read_keys, other_key + other_keys, calls_left - 1
    end
    entry = entry + ENTRY_HEAD + size
  end
end

if deferred then
  for key, lapse in pairs(deferred) do
    redis.call('SET', key, written[key], 'PX', time_to_live(lapse))
  end
end
if woken then
  for i, id in ipairs(woken) do reply[replied + i], woken[i] = id, format('%d', id) end
  -- Waiters also poll, so it does not matter if this is not allowed.
  local channel, sender = string.match(ARGV[SENDER], '^(%S+) (%S+)$')
  pcall(redis.pcall, 'PUBLISH', channel, sender .. ' ' .. table.concat(woken, ' '))
end
return refusal or reply
