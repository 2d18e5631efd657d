-- The twin of standing.py.
local NEVER = math.huge

local function find_tag(standing, terms, share_key)
  local count, place, queue = standing.count, standing.place, standing.count.queue
  local virtual_time = place and place.virtual_time or 0
  if queue then
    virtual_time = max(virtual_time, queue.virtual_times[terms.priority] or 0)
    if terms.claim > 0 then withdraw(queue, terms.claim) end
    local placeholder = take_placeholder(queue, terms.owner, terms.priority)
    if placeholder and not terms.tenant then standing.tenant_tag = placeholder[TAG] end
  end
  local share = terms.tenant and get(share_key)
  if share then
    decoding = share_key
    local lapse, tag, virtual_time_then = unpack(from_json(share))
    if lapse > now then
      standing.tenant_tag, virtual_time = tag + 0, max(virtual_time, virtual_time_then)
    end
    decoding = nil
  end
  standing.virtual_time, standing.share_key = virtual_time, share_key
  standing.tag = place and place.tag or max(virtual_time, standing.tenant_tag)
end

local function share_of(rival, own_tag, terms)
  if rival[PRIORITY] > terms.priority then return MAX_USED end
  if own_tag <= rival[TAG] then return 0 end
  local share = (own_tag - rival[TAG]) * rival[WEIGHT]
  return share < MAX_USED and share - share % 1 or MAX_USED
end

-- Of the claims before the call, those that it would delay.
local function would_delay(standing, queue, tag, terms)
  local count, cost, rank = standing.count, standing.cost, terms.rank
  local before = standing.claimed and rank
    and count_before(queue, terms.priority, rank.since, rank.order, terms.claim)
    or place_for(queue, terms.priority, tag)
  local delayed, size, ahead, wait = {}, 0, standing.own_ahead, standing.wait_alone
  for i = 1, before do
    if size == JUDGED_CLAIMS then
      standing.unjudged = before - i + 1
      break
    end
    local claim = claim_at(queue, i)
    local until_ready, is_delayed = claim[READY_AT] - now, false
    if terms.ahead and claim[OWNER] == terms.owner then
      is_delayed = false -- `ahead` counts this process's waiters already
    elseif size > 0 and wait > 0 then
      is_delayed = until_ready <= wait
    else
      local turn, followers = wait_for(count, claim[COST], ahead), 0
      local is_stalled = until_ready > turn
      if is_stalled then
        local share = min(share_of(claim, tag, terms), claim[BACKLOG])
        turn, followers = until_ready, max(share - claim[COST], 0)
      end
      local later_turn = wait_for(count, claim[COST], ahead + followers + cost)
      local needs_slots = count.limit[TWIN].is_leased
        and later_turn > 0 and until_ready <= later_turn
      is_delayed = (turn <= wait or later_turn > turn or needs_slots)
        and not (is_stalled and terms.passes_stalled)
      if is_delayed then
        ahead = ahead + claim[COST]
        wait = wait_for(count, cost, ahead)
      end
    end
    if is_delayed then
      size = size + 1
      delayed[size] = claim
    end
  end
  return delayed
end

local function queue_up(standing, queue, terms)
  local count, cost = standing.count, standing.cost
  local tag = terms.waits and standing.tag or NEVER
  local certain, horizon = standing.own_ahead, terms.horizon
  local likely, most, shortfall, capacity = certain, certain, 0, amounts_of(count)
  local due_from, due_by = now - OVERDUE - terms.late, now + standing.wait_alone + terms.horizon
  standing.claims_ahead = would_delay(standing, queue, tag, terms)
  if standing.unjudged > 0 then
    certain = certain + standing.unjudged * floor(queue.cost / queue.size)
    likely, most = certain, certain
  end
  for _, claim in ipairs(standing.claims_ahead) do
    local share = share_of(claim, tag, terms)
    if share < claim[COST] then share = claim[COST] end
    local known = share < claim[BACKLOG] and share or claim[BACKLOG]
    local is_due = due_from <= claim[DUE_AT] and claim[DUE_AT] <= due_by
    certain, likely = certain + claim[COST], likely + known
    most = most + (terms.waits and is_due and share or known)
    if claim[HORIZON] < horizon then horizon = claim[HORIZON] end
    if standing.place and capacity - claim[CAPACITY] > shortfall then
      shortfall = capacity - claim[CAPACITY]
    end
  end
  for _, each in ipairs(queue.placeholders) do
    if each[PRIORITY] >= terms.priority and not (terms.ahead and each[OWNER] == terms.owner) then
      local share = share_of(each, tag, terms)
      local known = min(share, each[BACKLOG])
      local expected = terms.waits and (each[PRIORITY] == terms.priority or each[BACKLOG] > 0)
      likely, most = likely + known, most + (expected and share or known)
    end
  end
  standing.before = certain
  if most == standing.own_ahead then return end
  local wait, remaining = check(count, cost, most + shortfall)
  if wait <= horizon then
    standing.remaining = remaining
    return
  end
  standing.behind, standing.least_wait = true, wait_for(count, cost, certain)
  standing.yielding = standing.least_wait <= horizon
  wait, remaining = check(count, cost, likely + shortfall)
  standing.wait, standing.remaining = max(wait, 1), wait > 0 and remaining or 0
end

local function new_standing(count, cost, terms, blocked_for, share_key)
  local own_ahead = terms.ahead and terms.ahead[count.index] or 0
  local wait, remaining = check(count, cost, own_ahead)
  local place = terms.waits and terms.places and terms.places[count.index]
  local standing = {
    count = count, cost = cost, own_ahead = own_ahead, had_queue = count.queue ~= nil,
    wait = wait, least_wait = wait, wait_alone = wait, remaining = remaining,
    reset = reset_after(count), blocked_for = blocked_for,
    waits_for_slots = count.limit[TWIN].is_leased and blocked_for == 0,
    place = place, claimed = place and place.claimed,
    tag = 0, virtual_time = 0, tenant_tag = -NEVER, claims_ahead = {}, unjudged = 0, before = 0,
  }
  if terms.waits then find_tag(standing, terms, share_key) end
  if cost > 0 and count.queue then queue_up(standing, count.queue, terms) end
  if blocked_for > 0 then
    standing.wait = max(standing.wait, blocked_for)
    standing.least_wait = max(standing.least_wait, blocked_for)
    standing.remaining, standing.reset = 0, max(standing.reset, blocked_for)
  end
  return standing
end
