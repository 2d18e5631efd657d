-- The start of the general script. codec.py describes KEYS and ARGV.
--
-- Each function, each table and each outer variable that a function uses is allocated anew on
-- every run. A small batch pays for them all, so the files before the rules have few.
local LONE_CALL, BATCH, SENDER, FIRST_TERMS = 1, 2, 3, 4 -- in ARGV
local SEED, CLOCK, PROBE, ADJUSTING, KEYS_TO_READ, FIRST_ENTRY = 1, 2, 3, 4, 5, 6 -- in the batch
local UNTIL, RECORD, OFFER_LASTS, OFFER = 1, 2, 3, 4 -- in a basis; its overrides follow
local PLAIN, UNCHECKED = 0, 1 -- in place of a basis: no key has an override; any may

local batch = cjson.decode(ARGV[BATCH])
local adjusting = batch[ADJUSTING] == 1 -- if not, a twin may leave out `refund` and `settle`

local now, is_server_time = batch[CLOCK], batch[CLOCK] < 0
if is_server_time then
  local time = redis.call('TIME')
  now = time[1] * SECOND + time[2]
end
