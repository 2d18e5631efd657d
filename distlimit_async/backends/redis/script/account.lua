-- The twin of account.py. A ticket's record is its expiry and then, for each debit, what it holds
-- and its receipt. Here a receipt's LAPSE is an instant, or 0 if the debit has no receipt.

local function debits_from(record, size)
  local debits = {}
  for first = 2, #record, 1 + size do
    insert(debits, { held = record[first], receipt = { unpack(record, first + 1, first + size) } })
  end
  return debits
end

local function record_of(expires_at, debits)
  local numbers = { format('%d', expires_at) }
  for _, debit in ipairs(debits) do
    insert(numbers, format('%d', debit.held))
    for _, number in ipairs(debit.receipt) do insert(numbers, format('%d', number)) end
  end
  return '[' .. concat(numbers, ',') .. ']'
end

local function keep_paid(debits, position, cost)
  if cost <= 0 then return end
  local after = debits[position + 1]
  if after and after.receipt[LAPSE] == 0 then
    after.held = after.held + cost
  else
    local none = {}
    for i = 1, #debits[position].receipt do none[i] = 0 end
    insert(debits, position + 1, { held = cost, receipt = none })
  end
end

-- `stamp` and `generation` are those of the new charge.
local function is_brought_along(span, last, stamp, generation)
  local size = floor(span / SLICES)
  return last[GENERATION] == generation and muldiv(last[STAMP], 1, size) == muldiv(stamp, 1, size)
end

local function joined(index, older, newer, newest)
  local function counts(receipt)
    return receipt[GENERATION] == newest[GENERATION] and receipt[LAPSE] > newest[STAMP]
  end
  local first, second, held = older.receipt, newer.receipt, older.held + newer.held
  if counts(first) ~= counts(second) then return nil end
  if not counts(first) then return { held = held, receipt = second } end
  if first[LAPSE] == second[LAPSE] or keeps_one_sum[index] then
    first[LAPSE] = second[LAPSE]
    return { held = held, receipt = first }
  end
end

local function compacted(index, debits)
  local kept, excess, newest = { debits[1] }, #debits - FEW_DEBITS, debits[#debits].receipt
  for i = 2, #debits do
    local joint = excess > 0 and joined(index, kept[#kept], debits[i], newest)
    if joint then kept[#kept], excess = joint, excess - 1 else insert(kept, debits[i]) end
  end
  return kept
end
