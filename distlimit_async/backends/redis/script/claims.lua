-- The twin of claims.py.

local function goes_before(placeholder, claim)
  if placeholder[PRIORITY] == claim[PRIORITY] then return placeholder[TAG] < claim[TAG] end
  return placeholder[PRIORITY] > claim[PRIORITY] and placeholder[BACKLOG] > 0
end

local function wake_front(count, behind, freed)
  local queue = count.queue
  if not queue then return end
  local ahead, capacity = 0, amounts_of(count)
  for i = 1, min(LONGEST_SEARCH, queue.size) do
    if i > FRONT and ahead > 0 then break end
    local claim = claim_at(queue, i)
    local wait = wait_for(count, claim[COST], ahead + max(capacity - claim[CAPACITY], 0))
    local due_at = max(now + wait, claim[READY_AT])
    if behind > 0 then
      if claim[ID] == behind then behind = 0 end
    else
      local nearer = due_at < claim[DUE_AT] - claim[HORIZON]
      if claim[YIELDING] == 1 then
        nearer = ahead == 0
        for _, each in ipairs(queue.placeholders) do
          nearer = nearer and not goes_before(each, claim)
        end
      end
      if freed and claim[DUE_AT] > now and claim[READY_AT] <= now then
        nearer = nearer or capacity ~= claim[CAPACITY] or wait_for(count, claim[COST], 0) == 0
      end
      if count.limit[TWIN].is_leased then
        local is_nearly_ready = now < claim[READY_AT] and claim[READY_AT] <= now + SECOND
        nearer = wait == 0 and (nearer or (freed and is_nearly_ready))
      end
      if nearer then
        change_claim(queue, claim, DUE_AT, min(due_at, claim[DUE_AT]))
        change_claim(queue, claim, YIELDING, 0)
        wake(claim[ID])
      end
    end
    if claim[READY_AT] <= now + wait_for(count, claim[COST], ahead + 1) then
      ahead = ahead + claim[COST]
    end
  end
end

-- The later of `rank`, which may be nil, and the rank that the call would get on this count.
local function later_rank(rank, standing, terms)
  local own = rank_for(standing.count.queue or new_queue(), terms.priority, standing.tag)
  if not rank or rank.since < own.since or rank.since == own.since and rank.order < own.order then
    return own
  end
  return rank
end

local function make_claim(standing, binding, terms, turn, ready)
  local place, queue = standing.place, open_queue(standing.count)
  local backlog = place and place.backlog or 0
  if standing ~= binding and backlog > standing.cost then
    local room = room_after(binding.count, binding.least_wait, binding.before + binding.cost)
    backlog = min(backlog, (1 + floor(room / max(binding.cost, 1))) * standing.cost)
  end
  queue.virtual_times[terms.priority] = standing.virtual_time
  add_claim(queue, {
    [OWNER] = terms.owner,
    [PRIORITY] = terms.priority,
    [TAG] = standing.tag,
    [WEIGHT] = place and place.weight or terms.weight,
    [BACKLOG] = max(backlog, standing.cost),
    [EXPIRES_AT] = now + turn.renew_in + GRACE + terms.linger,
    [ID] = turn.claim,
    [SINCE] = turn.rank.since,
    [ORDER] = turn.rank.order,
    [COST] = standing.cost,
    [CAPACITY] = amounts_of(standing.count),
    [HORIZON] = terms.horizon,
    [READY_AT] = now + ready,
    [DUE_AT] = now + turn.delay,
    [YIELDING] = standing.yielding and 1 or 0,
    [RENEWED_AT] = now,
  })
end

local function refuse(standings, terms, write)
  local binding, holding, longest = standings[1], {}, 0
  for _, each in ipairs(standings) do
    if each.least_wait > binding.least_wait
      or each.least_wait == binding.least_wait and each.wait > binding.wait then
      binding = each
    end
    if each.claimed then insert(holding, each) end
    if not each.waits_for_slots then longest = max(longest, each.wait) end
  end
  local rank = terms.rank
  if not binding.claimed and not (holding[1] and terms.elsewhere > binding.least_wait) then
    insert(holding, binding)
    rank = rank and later_rank(rank, binding, terms)
  end
  if not rank then
    for _, each in ipairs(holding) do rank = later_rank(rank, each, terms) end
  end

  local count = binding.count
  local turn = {
    tags = {}, delay = max(binding.least_wait, terms.elsewhere), binding = count.index - 1,
    renew_in = terms.poll * max(#binding.claims_ahead + binding.unjudged, 1),
    spare = 0, claim = terms.claim, rank = rank,
  }
  if not binding.yielding and terms.elsewhere <= binding.least_wait then
    if binding.waits_for_slots then
      turn.delay = min(turn.renew_in, max(reset_after(count), POLL))
    end
    turn.renew_in = min(turn.renew_in, turn.delay)
  end
  if not write or longest > terms.max_wait then
    turn.claim = 0
  elseif turn.claim > 0 or not has_claim(count.queue, terms.owner, terms.priority) then
    if turn.claim == 0 then turn.claim = new_claim_id() end
    for _, each in ipairs(holding) do
      local ready = max(terms.elsewhere, each.blocked_for)
      for _, other in ipairs(standings) do
        if other ~= each then ready = max(ready, other.least_wait) end
      end
      local _, _, span = amounts_of(each.count)
      if each == binding or ready <= each.wait + span then
        make_claim(each, binding, terms, turn, ready)
        local has_moved = each ~= binding and not binding.claimed
        wake_front(each.count, has_moved and 0 or turn.claim, false)
      else
        wake_front(each.count, 0, false)
      end
      save(each.count)
    end
  end

  if binding.wait_alone > 0 and not binding.waits_for_slots
    and wait_for(count, binding.cost, binding.before + 1) == binding.least_wait then
    turn.spare = select(2, check(count, 0, binding.before))
  end
  for _, each in ipairs(holding) do
    turn.tags[each.count.index] = { each.tag, each.virtual_time }
  end
  return turn
end

local function challenge(standing, horizon)
  if not standing.behind or standing.wait_alone > horizon then return end
  local count, challenged = standing.count, false
  for i = 1, min(FRONT, #standing.claims_ahead) do
    local claim = standing.claims_ahead[i]
    if claim[RENEWED_AT] + POLL <= now and claim[EXPIRES_AT] > now + POLL + GRACE then
      change_claim(count.queue, claim, EXPIRES_AT, now + GRACE)
      wake(claim[ID])
      challenged = true
    end
  end
  if challenged then save(count) end
end

local function serve(standing, terms, lead)
  local count, place, cost, priority = standing.count, standing.place, standing.cost, terms.priority
  if cost == 0 or not (standing.had_queue or place and lead > 0) then return nil end
  local queue, capacity, limit, span = open_queue(count), amounts_of(count)
  local own_weight = place and place.weight or terms.weight
  local weights, lowest = add_weights(queue, priority, own_weight), NEVER
  for _, rival in ipairs(queue.placeholders) do
    if rival[PRIORITY] == priority then weights = weights + rival[WEIGHT] end
  end
  for _, owed in ipairs({ standing.claims_ahead, queue.placeholders }) do
    for _, each in ipairs(owed) do
      if each[PRIORITY] == priority and each[TAG] < lowest then lowest = each[TAG] end
    end
  end
  local moved = max(standing.virtual_time, standing.tag) + cost / weights
  local virtual_time = max(standing.virtual_time, min(moved, lowest))
  queue.virtual_times[priority] = virtual_time

  local start = max(standing.tag, standing.tenant_tag, virtual_time - capacity / terms.weight)
  local next_tag = start + cost / terms.weight
  if terms.tenant then
    local catch_up = max(next_tag - virtual_time, 0) * weights
    local lasts = 2 * SECOND + reset_after(count) + floor(min(catch_up * span / limit, HOUR))
    local lapse = now + lead + lasts
    put(standing.share_key, format('[%d,%.17g,%.17g]', lapse, next_tag, virtual_time), lapse)
  end

  local backlog = place and max(place.backlog - cost, 0) or 0
  if (backlog > 0 or terms.linger > 0) and #queue.placeholders < MAX_PLACEHOLDERS then
    insert(queue.placeholders, {
      [OWNER] = terms.owner,
      [PRIORITY] = priority,
      [TAG] = min(next_tag, place and place.next_tag or NEVER),
      [WEIGHT] = own_weight,
      [BACKLOG] = backlog,
      [EXPIRES_AT] = now + lead + terms.linger + 1,
    })
  end
  return { next_tag, virtual_time }
end
