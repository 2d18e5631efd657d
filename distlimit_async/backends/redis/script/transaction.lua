-- Reads and writes counts.
-- A count is stored as [stamp, lapse - stamp, generation, field...].
-- Any further numbers are for count.lua.
--
-- `limits` has a record for each limit: the twin's maker, the size and format of a state, and where
-- its queue and list are among a call's other keys. It has room for the twin, which the driver
-- adds, and for outright.lua's notes on the call in hand.
local MAKE, SIZE, FORMAT, QUEUE, LIST, TWIN = 1, 2, 3, 4, 5, 6
local STATE, OLD_LAPSE, WAIT, REMAINING = 7, 8, 9, 10
local GENERATIONS = 524288
local limits = {
  EACH_LIMIT
    { ITS_MAKER, ITS_SIZE, ITS_FORMAT, ITS_QUEUE_OFFSET, ITS_LIST_OFFSET, nil, nil, nil, nil, nil },
  END_EACH
}
local MGET_MOST = 4000 -- unpack fails at 8,000

-- What the batch found, by position in KEYS. Whatever writes a block also changes it here.
local to_read = batch[KEYS_TO_READ]
local found = redis.call('MGET', unpack(KEYS, 1, to_read < MGET_MOST and to_read or MGET_MOST))
for from = MGET_MOST, to_read - 1, MGET_MOST do
  local last = min(to_read, from + MGET_MOST)
  for i, value in ipairs(redis.call('MGET', unpack(KEYS, from + 1, last))) do
    found[from + i] = value
  end
end

local written = {} -- by name: what the batch has made of a key since, or false if it deleted it
local deferred -- by name: the lapses of the counts whose latest values are set as the batch ends
local decoding -- the key to blame for any error just now

-- The state of the count at this position in KEYS, or false.
local function read_count(limit, position)
  local key = KEYS[position]
  local text = written[key]
  if text == nil then text = found[position] end
  if not text then return false end
  decoding = key
  local s = cjson.decode(text)
  local size = limit[SIZE]
  for i = 1, s[size + 1] and #s or size do
    local number = s[i]
    if not (number >= 0 and number < EXACT) then error('out of range') end
  end
  decoding = nil
  s[LAPSE] = s[STAMP] + s[LAPSE]
  return s
end

local function fresh_state(limit, at)
  local twin = limit[TWIN]
  if twin.from and (at < twin.from or at >= twin.till) then error({ out_of_date = at }) end
  batch[SEED] = batch[SEED] + 1
  local s = { at, at, batch[SEED] % GENERATIONS, 0, 0, 0 }
  for i = 7, limit[SIZE] do s[i] = 0 end
  return s
end

-- `old_lapse` is that of the stored count, or false if there is none. With GET, a key of another
-- type is not overwritten, although MGET gave nothing for it; and the reply is cheaper than OK.
local function write_count(key, text, lapse, old_lapse)
  if written[key] then
    deferred = deferred or {}
    deferred[key] = lapse
  else
    local ttl = time_to_live(lapse, old_lapse)
    if ttl then
      command('SET', key, text, 'PX', ttl, 'GET')
    else
      command('SET', key, text, 'KEEPTTL', 'GET')
    end
  end
  written[key] = text
end
