-- The twin of adjust.py. Each change reads its count, and then any blocks that it is about.

local function set_block(position, till)
  local key = KEYS[position]
  local text = till and format('%d', till)
  if till then put(key, text, till) else delete(key) end
  refresh(position, text)
end

local function block(change)
  local position, till = change.position + 1, now + change.amount
  if not found[position] then check_absent(KEYS[position]) end
  if till > max(block_end(position), now) then set_block(position, till) end
end

local function load_for(change)
  local late = change.verb == 'withdraw' and now or 0
  return load_count(change.index, change.position, change.queue_position, late)
end

local function load_whole(change)
  local count = load_for(change)
  for i = 1, count.queue and count.queue.size or 0 do claim_at(count.queue, i) end
  return count
end

-- These are how an operator clears what is damaged, so they work even if the count cannot be read.
local function clear(change)
  local limit = limits[change.index]
  local is_sound, count = pcall(load_whole, change)
  decoding = nil
  if change.verb ~= 'reset' then
    set_block(change.position + 1, false)
  else
    delete(KEYS[change.position])
    if limit[LIST] then delete(KEYS[change.queue_position + 1]) end
    if is_sound and count.queue then
      count.state, count.booked, count.old_lapse = false, false, false
      move_to(count, now)
      save(count)
    else
      delete(KEYS[change.queue_position])
    end
  end
  for i = 1, is_sound and count.queue and count.queue.size or 0 do
    wake(claim_at(count.queue, i)[ID])
  end
end

local function still_counts(receipt, s, at)
  receipt[LAPSE] = receipt[STAMP] + receipt[LAPSE]
  return receipt[GENERATION] == s[GENERATION] and receipt[STAMP] <= at and at < receipt[LAPSE]
end

-- Returns the receipt of a charge, or how much a settlement has freed.
local function change_count(change)
  local count, verb, amount = load_for(change), change.verb, change.amount
  if verb == 'lower' then return lower(count, amount, change.held, change.receipt) end
  local twin, s, at, freed = count.limit[TWIN], count.state, count.at, nil
  if verb == 'settle' then
    freed = 0
    if still_counts(change.receipt, s, at) then
      local used, settle = used_of(count, s, at), twin.settle or twin.refund
      settle(s, at, amount, change.receipt, change.held, count.list)
      freed = used - (s[LAPSE] > at and used_of(count, s, at) or 0)
    end
  elseif verb == 'refuse' then
    if still_counts(change.receipt, s, at) then
      twin.refused(s, at, amount, change.receipt, change.held)
      save(count)
    end
    return false
  elseif verb == 'renew' then
    if not still_counts(change.receipt, s, at) then return false end
    if change.held > 0 then
      twin.settle(s, at, change.held, change.receipt, change.held, count.list)
    end
    twin.charge(s, at, amount, count.list)
  elseif verb == 'top_up' then
    local _, _, span = amounts_of(count)
    change.is_brought_along = is_brought_along(span, change.receipt, at, s[GENERATION])
    if change.is_brought_along and still_counts(change.receipt, s, at) then
      local used = used_of(count, s, at)
      twin.settle(s, at, change.held, change.receipt, change.held, count.list)
      amount = amount + used - used_of(count, s, at)
    end
    twin.charge(s, at, amount, count.list)
  elseif verb ~= 'withdraw' then
    twin[verb](s, at, amount, count.list)
  elseif count.queue then
    withdraw(count.queue, amount)
  end
  if verb == 'charge' or verb == 'renew' or verb == 'top_up' then return save(count) end
  if count.queue then wake_front(count, 0, true) end
  save(count)
  return freed
end

-- Python works out the usage from this state, so a log has to be rid of its expired entries.
local function read(change)
  local count = load_for(change)
  local s, limit = count.state, count.limit
  check(count, 0, 0)
  local till = max(block_end(change.position + 1), block_end(change.position + 2))
  local text = format(limit[FORMAT], s[STAMP], s[LAPSE] - s[STAMP],
    unpack(s, GENERATION, limit[SIZE]))
  return { count.at, text, till > now and till or 0 }
end

-- A copy of a debit's receipt in the form that a change has, with the time to its lapse.
local function as_sent(receipt)
  local copy = { unpack(receipt) }
  copy[LAPSE] = receipt[LAPSE] - receipt[STAMP]
  return copy
end

local function load_record(change)
  local key, width = change.record_key, 1 + limits[change.index][SIZE]
  local text = get(key)
  if not text then
    check_absent(key)
    return change.receipt
  end
  decoding = key
  local record = from_json(text)
  if #record % width ~= 1 then error('cut short') end
  for i = 1, #record do
    if not (record[i] >= 0 and record[i] < EXACT) then error('out of range') end
  end
  decoding = nil
  return record
end

-- Returns the receipt of the new charge, which is added to the debits.
local function raise_by(change, debits, cost)
  local limit, last = limits[change.index], debits[#debits]
  change.verb, change.amount = 'charge', cost
  if limit[LIST] and #debits >= FEW_DEBITS and last.receipt[LAPSE] > 0 then
    change.verb, change.held, change.receipt = 'top_up', last.held, as_sent(last.receipt)
  end
  local text = change_count(change)
  local receipt = from_json(text)
  receipt[LAPSE] = receipt[STAMP] + receipt[LAPSE]
  if change.is_brought_along then cost = cost + remove(debits).held end
  insert(debits, { held = cost, receipt = receipt })
  return text
end

local function total(change)
  local record, limit = load_record(change), limits[change.index]
  if now >= record[1] then return false end
  local debits, left, refunds = debits_from(record, limit[SIZE]), change.amount, {}
  for i, debit in ipairs(debits) do
    local held = debit.held
    if held > left and debit.receipt[LAPSE] > 0 then
      insert(refunds, { position = i, amount = held - left, held = held })
      debit.held = left
    end
    left = max(left - held, 0)
  end
  if left == 0 and #refunds == 0 then return { 0, false } end

  for i = #refunds, 1, -1 do -- The newest is given back first.
    local refund = refunds[i]
    change.verb, change.amount, change.held = 'settle', refund.amount, refund.held
    change.receipt = as_sent(debits[refund.position].receipt)
    keep_paid(debits, refund.position, refund.amount - change_count(change))
  end
  local kept = {}
  for _, debit in ipairs(debits) do
    if debit.held > 0 then insert(kept, debit) end
  end
  local text = left > 0 and raise_by(change, kept, left)
  if text then kept = compacted(change.index, kept) end
  put(change.record_key, record_of(record[1], kept), record[1])
  return { left, text }
end

local steps = {
  read = read, total = total,
  charge = change_count, refund = change_count, settle = change_count, withdraw = change_count,
  renew = change_count, top_up = change_count, lower = change_count, refuse = change_count,
  block = block, block_key = block, reset = clear, unblock = clear, unblock_key = clear,
  fetch = fetch_record, put = put_record, run = run,
}

-- How many blocks a change reads after its count.
local blocks_read = { read = 2, block = 1, block_key = 1, unblock = 1, unblock_key = 1 }

local function adjust(entry)
  local changes, position, queue_position = {}, read_key, other_key
  for i = 1, batch[entry + HOW_MANY] do
    local first = entry + ENTRY_HEAD + (i - 1) * CHANGE_SIZE
    local verb, index = batch[first], batch[first + 1]
    local change = {
      verb = verb, index = index, amount = batch[first + 2], held = batch[first + 3],
      receipt = batch[first + 4], position = position, queue_position = queue_position,
    }
    position = position + 1 + (blocks_read[verb] or 0)
    if verb ~= 'fetch' and verb ~= 'put' and verb ~= 'run' then
      queue_position = queue_position + (limits[index][LIST] and 2 or 1)
    end
    if verb == 'total' then
      change.record_key, queue_position = KEYS[queue_position], queue_position + 1
    end
    -- Damage to any count has to be found before the first is changed.
    if i > 1 and (steps[verb] == change_count or verb == 'total') then load_for(change) end
    if i > 1 and verb == 'total' then load_record(change) end
    changes[i] = change
  end
  for i = 1, #changes do
    changes[i] = steps[changes[i].verb](changes[i]) or false
  end
  return changes
end
