-- The twin of `judge` in admit.py. Its `take` is in outright.lua.

local decoded_terms = {
  [0] = {
    priority = 0, owner = 0, max_wait = 0, weight = 1, horizon = 0, linger = 0, poll = 0, late = 0,
    claim = 0, elsewhere = 0,
  },
}
local function terms_at(number)
  decoded_terms[number] = decoded_terms[number] or from_json(ARGV[FIRST_TERMS - 1 + number])
  return decoded_terms[number]
end

local function may_book(standings, wait, terms)
  for _, each in ipairs(standings) do
    if each.behind or each.blocked_for > 0 then return false end
  end
  return wait <= terms.horizon and (not terms.book_on or standings[terms.book_on + 1].wait == wait)
end

-- Redis would cut a fraction off, so these go as text.
local function exactly(number)
  return format('%.17g', number)
end

local function as_answer(flags, standings, turn)
  local answer = { flags, false }
  for i, each in ipairs(standings) do
    answer[4 * i - 1], answer[4 * i] = each.wait, each.remaining
    local rate = each.count.limit[TWIN].rate
    answer[4 * i + 1] = each.reset
    answer[4 * i + 2] = each.receipt or rate and rate(each.count.state) or false
  end
  if turn then
    local tags, rank = {}, turn.rank and { turn.rank.since, exactly(turn.rank.order) } or false
    for i = 1, WIDTH do
      tags[i] = turn.tags[i] and { exactly(turn.tags[i][1]), exactly(turn.tags[i][2]) } or false
    end
    answer[2] = { tags, rank, turn.delay, turn.binding, turn.renew_in, turn.spare, turn.claim }
  end
  return answer
end

local function judge(entry)
  local terms, write = terms_at(batch[entry + TERMS]), batch[entry] ~= PEEK
  local standings, flags, wait = {}, DENIED, terms.elsewhere
  local first_share = other_key + batch[entry + OTHER_KEYS] - WIDTH -- if the call has a tenant
  for i = 1, WIDTH do
    local position = read_key + (i - 1) * STRIDE
    local count = load_count(i, position, other_key + limits[i][QUEUE], terms.late)
    local blocked_for = max(block_end(position + 1), block_end(position + STRIDE - 1), now) - now
    local share_key = terms.tenant and KEYS[first_share + i - 1]
    standings[i] = new_standing(count, batch[entry + COSTS + i], terms, blocked_for, share_key)
    wait = max(wait, standings[i].wait)
    if blocked_for > 0 then flags = DENIED + BLOCKED end
  end

  if wait > 0 and not may_book(standings, wait, terms) then
    for _, each in ipairs(write and standings or {}) do challenge(each, terms.horizon) end
    return as_answer(flags, standings, terms.waits and refuse(standings, terms, write))
  end

  local turn = { tags = {}, delay = wait, binding = 0, renew_in = 0, spare = 0, claim = 0 }
  for _, each in ipairs(standings) do
    each.wait = 0
    -- A calendar may be out of date at that instant, which has to be known before any charge.
    if write and each.cost > 0 and wait > 0 and can_be_booked(each.count) then
      move_to(each.count, now + wait)
      each.count.booked = true
    end
  end
  for i, each in ipairs(write and standings or {}) do
    local count = each.count
    if each.cost > 0 then
      each.remaining = count.limit[TWIN].charge(count.state, count.at, each.cost, count.list)
      each.reset = max(count.state[LAPSE] - now - wait, 0)
    end
    if terms.waits then
      turn.tags[i] = serve(each, terms, wait)
      wake_front(count, 0, false)
    end
    if each.cost > 0 then
      each.receipt = save(count)
    elseif terms.waits and each.had_queue then
      save(count)
    end
  end
  return as_answer(0, standings, terms.waits and turn)
end
