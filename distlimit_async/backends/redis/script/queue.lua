-- The twin of queue.py. A call looks at only a few claims of a long queue, so a queue is stored as
-- a Redis list in which each claim has a cell of its own:
--
--   element 0  Lines. First the totals, in JSON: the first and last expiry, the claims' cost and
--              the last cell; then for each priority: itself, its virtual time, and its claims'
--              number and weight. Then the free cells, in hex. Then each placeholder, in JSON.
--   element 1  The order. Each claim has #ID@OWNER and its cell, in hex of a fixed width. The first
--              two are cut short, because Lua takes time over every byte of a string.
--   the rest   The cells, each with a claim in JSON. A placeholder has a claim's first six fields.
local OWNER, PRIORITY, TAG, WEIGHT, BACKLOG, EXPIRES_AT = 1, 2, 3, 4, 5, 6
local ID, SINCE, ORDER, COST, CAPACITY, HORIZON = 7, 8, 9, 10, 11, 12
local READY_AT, DUE_AT, YIELDING, RENEWED_AT = 13, 14, 15, 16
local TOTALS_SIZE, ORDER_WIDTH, CELL_WIDTH = 4, 13, 3
local SHORT = 65536 -- ids and owners stand in the order modulo this

local from_json, find, sub = cjson.decode, string.find, string.sub
local concat, insert, remove = table.concat, table.insert, table.remove

local function new_queue(key)
  return {
    key = key, order = '', size = 0, free = '', last_cell = 1, cost = 0, placeholders = {},
    first_expiry = EXACT, last_expiry = 0, -- bounds, which only `drop_expired` makes tight again
    virtual_times = {}, members = {}, weights = {}, -- by priority
    decoded = {}, changed = {}, -- claims, by cell
    lines = {}, -- the stored text of each placeholder
    hint = 0, -- a place that has just been looked for
  }
end

local function is_occupied(queue)
  return queue and (queue.size > 0 or queue.placeholders[1] ~= nil)
end

local function cell_at(queue, i)
  return tonumber(sub(queue.order, i * ORDER_WIDTH - CELL_WIDTH + 1, i * ORDER_WIDTH), 16)
    or error({ damaged = queue.key })
end

local function claim_at(queue, i)
  local cell = cell_at(queue, i)
  local claim = queue.decoded[cell]
  if not claim then
    local outer = decoding
    decoding = queue.key
    claim = from_json(command('LINDEX', queue.key, cell))
    if #claim ~= RENEWED_AT then error('not a claim') end
    queue.decoded[cell], decoding = claim, outer
  end
  return claim
end

local function note_expiry(queue, expires_at)
  if expires_at < queue.first_expiry then queue.first_expiry = expires_at end
  if expires_at > queue.last_expiry then queue.last_expiry = expires_at end
end

-- `sign` is 1 for a claim that comes, and -1 for one that goes.
local function add_to_totals(queue, claim, sign)
  local priority = claim[PRIORITY]
  queue.cost = queue.cost + sign * claim[COST]
  queue.members[priority] = (queue.members[priority] or 0) + sign
  queue.weights[priority] = max((queue.weights[priority] or 0) + sign * claim[WEIGHT], 0)
  note_expiry(queue, claim[EXPIRES_AT])
end

-- The claim must have been read by `claim_at`.
local function change_claim(queue, claim, field, value)
  claim[field] = value
  note_expiry(queue, claim[EXPIRES_AT])
  for cell, each in pairs(queue.decoded) do
    if each == claim then queue.changed[cell] = claim end
  end
end

local function remove_at(queue, i)
  local cell, order = cell_at(queue, i), queue.order
  add_to_totals(queue, claim_at(queue, i), -1)
  queue.order = sub(order, 1, (i - 1) * ORDER_WIDTH) .. sub(order, i * ORDER_WIDTH + 1)
  queue.size, queue.free = queue.size - 1, queue.free .. format('%03x', cell)
  queue.decoded[cell], queue.changed[cell] = nil, nil
end

-- This reads every claim, so it also works the totals out afresh.
local function drop_expired(queue, late)
  for i = queue.size, 1, -1 do
    local claim = claim_at(queue, i)
    if claim[EXPIRES_AT] <= now - late then
      remove_at(queue, i)
    elseif claim[EXPIRES_AT] <= now then
      change_claim(queue, claim, EXPIRES_AT, now + 1)
    end
  end
  queue.cost, queue.members, queue.weights = 0, {}, {}
  queue.first_expiry, queue.last_expiry = EXACT, 0
  for i = 1, queue.size do add_to_totals(queue, claim_at(queue, i), 1) end
end

-- The stored queue without what has expired, or nil if that leaves nothing.
local function load_alive(key, late)
  local text = command('LINDEX', key, '0')
  if not text then return nil end
  local queue, lines, start = new_queue(key), {}, 1
  repeat
    local stop = find(text, '\n', start, true)
    insert(lines, sub(text, start, stop and stop - 1 or -1))
    start = stop and stop + 1
  until not start

  decoding = key
  local totals, in_use = from_json(lines[1]), {}
  queue.first_expiry, queue.last_expiry, queue.cost, queue.last_cell = unpack(totals)
  queue.order, queue.free = command('LINDEX', key, '1'), lines[2] .. ''
  queue.size = #queue.order / ORDER_WIDTH
  if queue.size % 1 ~= 0 then error('not an order') end
  for i = TOTALS_SIZE + 1, #totals, 4 do
    queue.members[totals[i]], queue.weights[totals[i]] = totals[i + 2], totals[i + 3]
  end
  if queue.first_expiry <= now then drop_expired(queue, late) end
  for i = 3, #lines do
    local placeholder = from_json(lines[i])
    if placeholder[EXPIRES_AT] > now then
      insert(queue.placeholders, placeholder)
      queue.lines[placeholder], in_use[placeholder[PRIORITY]] = lines[i], true
    end
  end
  for i = TOTALS_SIZE + 1, #totals, 4 do
    local priority = totals[i]
    if in_use[priority] or (queue.members[priority] or 0) > 0 then
      queue.virtual_times[priority] = totals[i + 1]
    end
  end
  decoding, queue.length = nil, queue.last_cell + 1
  return is_occupied(queue) and queue or nil
end

-- Returns when the last of it expires. `length` is that of its list, or nil if it is a new one.
local function save_queue(queue)
  local key, expires_at = queue.key, queue.last_expiry
  local totals = {
    format('[%d,%d,%d,%d', queue.first_expiry, queue.last_expiry, queue.cost, queue.last_cell),
  }
  for priority, time in pairs(queue.virtual_times) do
    local members = queue.members[priority] or 0
    local weight = members > 0 and queue.weights[priority] or 0
    insert(totals, format('%d,%.17g,%d,%.17g', priority, time, members, weight))
  end
  local lines = { concat(totals, ',') .. ']', queue.free }
  for i, each in ipairs(queue.placeholders) do
    lines[i + 2] = queue.lines[each] or format('[%d,%d,%.17g,%.17g,%d,%d]', unpack(each))
    if each[EXPIRES_AT] > expires_at then expires_at = each[EXPIRES_AT] end
  end

  if not queue.length then command('DEL', key) end
  for _ = queue.length or 0, queue.last_cell do command('RPUSH', key, '') end
  command('PEXPIRE', key, time_to_live(expires_at))
  command('LSET', key, '0', concat(lines, '\n'))
  command('LSET', key, '1', queue.order)
  for cell, claim in pairs(queue.changed) do
    local pattern = '[%d,%d,%.17g,%.17g,%d,%d,%d,%d,%.17g,%d,%d,%d,%d,%d,%d,%d]'
    command('LSET', key, cell, format(pattern, unpack(claim)))
  end
  queue.length, queue.changed = queue.last_cell + 1, {}
  return expires_at
end

-- How many claims stand before one of this priority, rank and id.
local function count_before(queue, priority, since, order, id)
  local function is_before(claim)
    if claim[PRIORITY] ~= priority then return claim[PRIORITY] > priority end
    if claim[SINCE] ~= since then return claim[SINCE] < since end
    if claim[ORDER] ~= order then return claim[ORDER] < order end
    return claim[ID] < id
  end
  local low, high, hint = 0, queue.size, min(queue.hint, queue.size)
  if hint > 0 and is_before(claim_at(queue, hint)) then low = hint end
  if hint < high and not is_before(claim_at(queue, hint + 1)) then high = hint end
  while low < high do
    local middle = ceil((low + high) / 2)
    if is_before(claim_at(queue, middle)) then low = middle else high = middle - 1 end
  end
  return low
end

-- How many claims go before a call with this tag.
local function place_for(queue, priority, tag)
  local function is_after(i)
    local claim = claim_at(queue, i)
    return claim[PRIORITY] < priority or claim[PRIORITY] == priority and claim[TAG] > tag
  end
  local low, high = 0, queue.size
  while low < high and low < JUDGED_CLAIMS do
    if is_after(low + 1) then high = low else low = low + 1 end
  end
  if low < high and not is_after(high) then low = high end
  while low < high do
    local middle = floor((low + high) / 2)
    if is_after(middle + 1) then high = middle else low = middle + 1 end
  end
  queue.hint = low
  return low
end

local function rank_for(queue, priority, tag)
  local place = place_for(queue, priority, tag)
  local after = place < queue.size and claim_at(queue, place + 1)
  if after and after[PRIORITY] == priority then return { since = after[SINCE], order = tag } end
  local before = place > 0 and claim_at(queue, place)
  if before and before[PRIORITY] == priority then
    return { since = max(now, before[SINCE] + 1), order = tag }
  end
  return { since = now, order = tag }
end

-- Where the first claim stands that has this value in its ID or OWNER, and any priority given.
local function search(queue, field, value, priority)
  local text, start = format(field == ID and '#%04x' or '@%04x', value % SHORT), 0
  while true do
    start = find(queue.order, text, start + 1, true)
    if not start then return nil end
    local place = ceil(start / ORDER_WIDTH)
    local claim = claim_at(queue, place)
    if claim[field] == value and (not priority or claim[PRIORITY] == priority) then return place end
  end
end

local function has_claim(queue, owner, priority)
  return queue and search(queue, OWNER, owner, priority)
end

-- `weights`, and those of the claims of this priority. A short queue's are added in order.
local function add_weights(queue, priority, weights)
  if queue.size > JUDGED_CLAIMS then return weights + (queue.weights[priority] or 0) end
  for i = 1, queue.size do
    local claim = claim_at(queue, i)
    if claim[PRIORITY] == priority then weights = weights + claim[WEIGHT] end
  end
  return weights
end

local function add_claim(queue, claim)
  local place = count_before(queue, claim[PRIORITY], claim[SINCE], claim[ORDER], claim[ID])
  local cell = queue.last_cell + 1
  if queue.free == '' then
    queue.last_cell = cell
  else
    cell = tonumber(sub(queue.free, -CELL_WIDTH), 16)
    queue.free = sub(queue.free, 1, -CELL_WIDTH - 1)
  end
  local text = format('#%04x@%04x%03x', claim[ID] % SHORT, claim[OWNER] % SHORT, cell)
  local order, split = queue.order, place * ORDER_WIDTH
  queue.order, queue.size = sub(order, 1, split) .. text .. sub(order, split + 1), queue.size + 1
  queue.decoded[cell], queue.changed[cell] = claim, claim
  add_to_totals(queue, claim, 1)
  if queue.size > MAX_CLAIMS then remove_at(queue, queue.size) end
end

local function withdraw(queue, id)
  local place = search(queue, ID, id)
  if place then
    remove_at(queue, place)
    queue.hint = place - 1
  end
end

local function take_placeholder(queue, owner, priority)
  for i, each in ipairs(queue.placeholders) do
    if each[OWNER] == owner and each[PRIORITY] == priority then
      return remove(queue.placeholders, i)
    end
  end
end
