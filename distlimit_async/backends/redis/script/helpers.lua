-- What the rules and the strategies' twins use. The straight script gets only those that it names.
local EXACT = 9007199254740992 -- doubles hold every whole number below this

local floor, ceil, min, max = math.floor, math.ceil, math.min, math.max
local format, unpack = string.format, unpack or table.unpack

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

-- The TTL for a key that is needed until `lapse`; or nil if the one for `old_lapse` still serves.
-- A TTL only frees memory, so it is generous. It runs on the server's time, which another clock
-- may lag. Its padding also covers a lapse that moves within one second.
local function time_to_live(lapse, old_lapse)
  if not is_server_time then return format('%d', (lapse - now) / 1000 + 60000) end
  local is_later = old_lapse and now < old_lapse and old_lapse <= lapse
  if is_later and lapse - lapse % SECOND <= old_lapse then return nil end
  return format('%d', (lapse - now) / 1000 + 2000)
end
