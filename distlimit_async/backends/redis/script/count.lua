-- The twin of count.py, with the rest of what transaction.py gives it.
--
-- While a count is booked or has a queue, numbers follow its state. The first is 1 if it is booked,
-- or else 0. Then, if it has a queue, come MARKER, 0, the queue's expiry and ANY_HORIZON, so that no
-- other call has to look for one. Any further numbers, in fours, are passed over.
local MARKER, ANY_HORIZON = 2000000000000, 1000000000

local function get(key)
  if written[key] == nil then return command('MGET', key)[1] end
  return written[key]
end

local function put(key, text, till)
  command('SET', key, text, 'PX', time_to_live(till))
  written[key] = text
end

local function delete(key)
  command('DEL', key)
  written[key], states[key] = false, nil
  if deferred then deferred[key] = nil end
end

-- MGET gives nothing for a key of another type, and SET would overwrite it.
local function check_absent(key)
  if command('EXISTS', key) == 1 then error({ damaged = key }) end
end

local function new_claim_id()
  batch[SEED] = batch[SEED] + 1
  return batch[SEED]
end

local function wake(id)
  woken = woken or {}
  insert(woken, id)
end

-- The capacity, limit and span of the count's strategy.
local decoded_amounts = {}
local function amounts_of(count)
  decoded_amounts[amounts] = decoded_amounts[amounts] or from_json(amounts)
  return unpack(decoded_amounts[amounts], 3 * count.index - 2, 3 * count.index)
end

-- Reads the state at the later of this instant and its stamp, when it may be a fresh one.
local function move_to(count, instant)
  local s = count.state
  local holds = s and (count.booked or s[LAPSE] > s[STAMP])
  count.at = holds and s[STAMP] > instant and s[STAMP] or instant
  if not holds or s[LAPSE] <= count.at then count.state = fresh_state(count.limit, count.at) end
end

-- `position` is the count's own in KEYS, and `queue_position` that of its queue, which its list
-- follows.
local function load_count(index, position, queue_position, late)
  local limit = limits[index]
  local s = read_count(limit, position)
  local count = {
    index = index, limit = limit, key = KEYS[position], queue_position = queue_position,
    list = limit[LIST] and KEYS[queue_position + 1],
    state = s, old_lapse = s and s[LAPSE], at = now,
  }
  if not s then check_absent(count.key) end
  local size = limit[SIZE]
  if s and s[size + 1] then
    if (#s - size) % 4 ~= 1 then error({ damaged = count.key }) end
    -- A stamp further ahead than any booking means that the clock has stepped back.
    count.booked = s[size + 1] == 1 and now < s[STAMP] and s[STAMP] <= now + SECOND
    if s[size + 2] == MARKER then
      count.has_queue_key, count.queue = true, load_alive(KEYS[queue_position], late)
    end
  end
  move_to(count, now)
  return count
end

local function can_be_booked(count)
  local twin = count.limit[TWIN]
  return not (twin.is_leased or twin.is_unlimited)
end

local function check(count, cost, ahead)
  if ahead > MAX_USED then ahead = MAX_USED end
  local wait, remaining = count.limit[TWIN].check(count.state, count.at, cost, ahead, count.list)
  if count.booked and can_be_booked(count) then return wait + count.at - now, 0 end
  return wait > 0 and wait + count.at - now or 0, remaining
end

local function wait_for(count, cost, ahead)
  return (check(count, cost, ahead))
end

local function room_after(count, delay, ahead)
  -- A twin may age the state that it checks, so it gets a copy.
  local s, instant = { unpack(count.state) }, max(now + delay, count.at)
  if s[LAPSE] <= instant then s, instant = fresh_state(count.limit, count.at), count.at end
  return select(2, count.limit[TWIN].check(s, instant, 0, min(ahead, MAX_USED), count.list))
end

local function reset_after(count)
  local lapse = count.state[LAPSE]
  return (count.booked or lapse > count.at) and lapse - now or 0
end

-- When the block at this position in KEYS ends.
local function block_end(position)
  local text = found[position]
  if text and not find(text, '^%d+$') then error({ damaged = KEYS[position] }) end
  return text and text + 0 or 0
end

local function open_queue(count)
  count.queue = count.queue or new_queue(KEYS[count.queue_position])
  return count.queue
end

-- Returns the receipt.
local function save(count)
  local s, limit, queue_expires_at = count.state, count.limit, nil
  if is_occupied(count.queue) then
    count.has_queue_key, queue_expires_at = true, save_queue(count.queue)
  elseif count.has_queue_key then
    delete(KEYS[count.queue_position])
    count.has_queue_key, count.queue = false, nil
  end

  local receipt = format(limit[FORMAT], s[STAMP], s[LAPSE] - s[STAMP],
    unpack(s, GENERATION, limit[SIZE]))
  local text = receipt
  if count.booked or queue_expires_at then
    local marker = queue_expires_at and format(',%d,0,%d,%d', MARKER, queue_expires_at, ANY_HORIZON)
    text = sub(receipt, 1, -2) .. (count.booked and ',1' or ',0') .. (marker or '') .. ']'
  end
  if text ~= receipt or s[LAPSE] > count.at then
    write_count(count.key, text, max(s[LAPSE], queue_expires_at or 0), count.old_lapse)
    states[count.key], count.old_lapse = nil, s[LAPSE]
  elseif count.old_lapse then
    delete(count.key)
    count.old_lapse = false
  end
  return receipt
end
