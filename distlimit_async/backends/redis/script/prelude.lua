-- What the rules and the strategies' twins all use. codec.py describes KEYS and ARGV.
--
-- Each function, each table and each outer variable that a function uses is allocated anew on
-- every run. A call that comes alone pays for them all, so the files before the rules have few.
local SEED, CLOCK, PROBE, ADJUSTING, KEYS_TO_READ, FIRST_ENTRY = 1, 2, 3, 4, 5, 6
local EXACT = 9007199254740992 -- doubles hold every whole number below this

local floor, ceil, min, max = math.floor, math.ceil, math.min, math.max
local format, unpack = string.format, unpack or table.unpack

local batch = cjson.decode(ARGV[1])
local adjusting = batch[ADJUSTING] == 1 -- if not, a twin may leave out `refund` and `settle`

local now = batch[CLOCK]
if now < 0 then
  local time = redis.call('TIME')
  now = time[1] * SECOND + time[2]
end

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
local function command(name, key, ...)
  local reply = redis.pcall(name, key, ...)
  if type(reply) == 'table' and reply.err then
    error(string.find(reply.err, 'WRONGTYPE') and { damaged = key } or { refusal = reply })
  end
  return reply
end

-- A TTL only frees memory, so it is generous. It runs on the server's time, which another clock
-- may lag. Its padding also covers a lapse that moves within one second.
local function time_to_live(till)
  return format('%d', (till - now) / 1000 + (batch[CLOCK] < 0 and 2000 or 60000))
end

local function ttl_covers(old_lapse, lapse)
  return lapse - lapse % SECOND <= old_lapse and batch[CLOCK] < 0
end
