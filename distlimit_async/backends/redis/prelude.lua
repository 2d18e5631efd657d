-- What the driver, the verbs and the strategies' twins all use.
-- ARGV: the time or '' for the server's, the padding of TTLs in ms, a random first life, whether
-- this is a probe, and then an order for each call.
local floor, ceil, min, max = math.floor, math.ceil, math.min, math.max
local format, match, unpack = string.format, string.match, unpack or table.unpack
local EXACT = 2 ^ 53 -- doubles hold every whole number below this

-- a * b // c and the remainder, exactly, although a * b may be beyond EXACT. A quotient that is
-- itself beyond EXACT comes out as some other such number.
local function muldiv(a, b, c)
  local product = a * b
  if product < EXACT then
    local rest = product % c
    return (product - rest) / c, rest
  end
  local whole = floor(a / c) * b + floor(b / c) * (a % c)
  a, b = a % c, b % c
  local quotient, rest, bit = 0, 0, 2 ^ 50
  while bit >= 1 do -- long multiplication, by the bits of b
    quotient, rest = 2 * quotient, 2 * rest
    if b >= bit then b, rest = b - bit, rest + a end
    while rest >= c do quotient, rest = quotient + 1, rest - c end
    bit = bit / 2
  end
  return whole + quotient, rest
end

local function muldiv_up(a, b, c)
  local quotient, rest = muldiv(a, b, c)
  return rest > 0 and quotient + 1 or quotient
end

-- A fault in one call's data must not stop its batch, and a refusal by the server must.
local failure, refusal

local function fail(status, detail)
  failure = { status, detail }
  error('failed')
end

local function damaged(key)
  fail(DAMAGED, key)
end

local function command(name, key, ...)
  local reply = redis.pcall(name, key, ...)
  if type(reply) == 'table' and reply.err then
    if match(reply.err, 'WRONGTYPE') then damaged(key) end
    refusal = reply
    error('refused')
  end
  return reply
end

local clock = tonumber(ARGV[1])
if not clock then
  local time = redis.call('TIME')
  clock = time[1] * SECOND + time[2]
end
local padding, last_life = ARGV[2] + 0, ARGV[3] + 0

-- A TTL only frees memory, so it is generous.
local function time_to_live(till)
  return format('%d', floor((till - clock) / 1000) + padding)
end

-- Every key is read once for the batch; `written` has what the batch has changed since.
local stored, written = redis.call('MGET', unpack(KEYS)), {}

local function value_at(k)
  local value = written[KEYS[k]]
  if value == nil then return stored[k] end
  return value
end

-- A count is "stamp lapse-stamp life field...". What follows it is for verbs.lua.
local function decode(twin, text, key)
  local s, size = { match(text, twin.pattern) }, twin.size
  if not s[1] then damaged(key) end
  for i = 1, size do
    local number = s[i] + 0
    if number >= EXACT then damaged(key) end
    s[i] = number
  end
  s[2] = s[1] + s[2]
  return s, s[size + 1]
end

local function encode(twin, s)
  return format(twin.format, s[1], s[2] - s[1], unpack(s, 3, twin.size))
end

local function fresh(twin, at)
  last_life = last_life + 1
  local s = { at, at, last_life, 0, 0, 0 }
  for i = 7, twin.size do s[i] = 0 end
  return s
end
