-- The changes that are not about a count. The one key that each reads is a record's.

-- The text of what was found at this position in KEYS has changed.
local function refresh(position, text)
  local key = KEYS[position]
  for i = 1, batch[KEYS_TO_READ] do
    if KEYS[i] == key then found[i] = text end
  end
end

local function fetch_record(change)
  return { now, found[change.position] }
end

local function put_record(change)
  local key, lasts, text, in_place_of = KEYS[change.position], change.amount, unpack(change.receipt)
  if not in_place_of or in_place_of == (found[change.position] or '') then
    if text == '' then
      delete(key)
    elseif lasts < FOREVER then
      put(key, text, now + lasts)
    else
      command('SET', key, text)
    end
    refresh(change.position, text ~= '' and text)
  end
  return fetch_record(change)
end

-- For listing.py. That the server refuses such a command is no reason to stop the batch.
local function run(change)
  local ran, result = pcall(redis.pcall, unpack(change.receipt))
  if not ran then return { 0, tostring(type(result) == 'table' and result.err or result) } end
  if type(result) == 'table' and result.err then return { 0, result.err } end
  return { 1, result }
end
