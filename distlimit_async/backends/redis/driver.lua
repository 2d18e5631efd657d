-- Runs a batch: the calls in order, each an atomic step, all at one instant.
-- An order is JSON: [verb, parts, owner, patience, horizon, turn], where a part is
-- [strategy code, its arguments, how many blocks it has, cost, ahead, receipt, held].
-- A part's keys are its count, its list if it has one, and its blocks.
-- The reply is the answers end to end: flags, then wait, remaining, reset, receipt for each part.
local makers, orders, verbs = {}, {}, nil
local reply, n = {}, 0

local function read_order(text)
  local raw = cjson.decode(text)
  local order = {
    verb = raw[1], parts = raw[2], keys = 0, width = 1 + 4 * #raw[2], plain = false,
    owner = raw[3], patience = raw[4], horizon = raw[5], turn = raw[6] + 1,
  }
  for i, part in ipairs(raw[2]) do
    local code = part[1]
    makers[code] = makers[code] or twins[code]()
    local twin = makers[code](unpack(part[2]))
    twin.size = twin.fields + 3
    twin.pattern = '^(%d+)' .. string.rep(' (%d+)', twin.size - 1) .. '(.*)$'
    twin.format = '%d' .. string.rep(' %d', twin.size - 1)
    local first_block = order.keys + (twin.has_list and 2 or 1)
    order.parts[i] = {
      twin = twin, count = order.keys, first_block = first_block,
      last_block = first_block + part[3] - 1,
      cost = part[4], ahead = part[5], receipt = part[6], held = part[7],
    }
    order.keys = first_block + part[3]
  end
  local part = order.parts[1]
  order.plain = order.verb == 'take' and #order.parts == 1 and part.cost > 0 and not part.twin.from
  orders[text] = order
  return order
end

-- The common case: one limit, no block, no waiters, and a clock that runs forward.
-- Returns false, with nothing changed, for anything else.
local function take_plain(order, k)
  local part = order.parts[1]
  for block = k + part.first_block, k + part.last_block do
    if value_at(block) then return false end
  end
  local twin, cost, key, old = part.twin, part.cost, KEYS[k], value_at(k)
  local s, rest
  if old then
    s, rest = decode(twin, old, key)
    if rest ~= '' or s[1] > clock then return false end
  end
  local is_live = s and s[2] > clock
  if not is_live then s = fresh(twin, clock) end
  if twin.has_list then s.list = KEYS[k + 1] end
  if is_live then
    local wait, remaining = twin.check(s, clock, cost, 0)
    if wait > 0 then
      if wait <= order.patience then return false end
      reply[n + 1], reply[n + 2], reply[n + 3] = DENIED, wait, remaining
      reply[n + 4], reply[n + 5] = s[2] - clock, 0
      return true
    end
  end
  local remaining = twin.charge(s, clock, cost)
  local new = encode(twin, s)
  if old then
    command('SET', key, new, 'PX', time_to_live(s[2]))
  elseif not command('SET', key, new, 'PX', time_to_live(s[2]), 'NX') then
    damaged(key) -- MGET gives nothing for a key of another type
  end
  written[key] = new
  reply[n + 1], reply[n + 2], reply[n + 3] = 0, 0, remaining
  reply[n + 4], reply[n + 5] = s[2] - clock, new
  return true
end

local function answer(order, fields)
  for i = 1, order.width do reply[n + i] = fields[i] or 0 end
end

local function run(order, k)
  if order.plain and take_plain(order, k) then return end
  verbs = verbs or load_verbs()
  answer(order, verbs(order, k))
end

-- A server that is full or read-only still answers denials, so a probe begins with a write.
if ARGV[4] == 'probe' then redis.call('SET', KEYS[#KEYS], '', 'PX', '1') end

local k = 1
for i = 5, #ARGV do
  local order = orders[ARGV[i]] or read_order(ARGV[i])
  local ran, problem = pcall(run, order, k)
  if not ran then
    if refusal then return refusal end
    answer(order, failure or { DAMAGED, KEYS[k], tostring(problem) })
    failure = nil
  end
  k, n = k + order.keys, n + order.width
end
return reply
