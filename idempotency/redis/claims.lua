-- ARGV holds the lease and the retention in milliseconds and a letter for each
-- key's step, then for each key the values that mean "my claim" and "done".
-- The reply has a letter for each key: y(es), d(uplicate), c(onflict) or n(o).
local lease, retention, steps = ARGV[1], ARGV[2], ARGV[3]
local call, pcall, byte = redis.call, redis.pcall, string.byte
local TAKE, RENEW, COMPLETE = byte('trc', 1, 3)

-- A key of another type reads as a table, which is equal to no value.
local function take(key, claim, done)
  if call('SET', key, claim, 'NX', 'PX', lease) then return 'y' end
  local value = pcall('GET', key)
  if value == claim then return 'y' end
  if value == done then return 'd' end
  if type(value) == 'string' then
    if #value == #done and value:find('^d1:%x+$') then return 'c' end
    if value:find('^c1:%x+$') and call('PTTL', key) >= 0 then return 'n' end
  end
  -- What cannot be read is no proof that the message is done.
  call('SET', key, claim, 'PX', lease)
  return 'y'
end

local replies = {}
for i = 1, #KEYS do
  local key, step, claim, done = KEYS[i], byte(steps, i), ARGV[2 * i + 2], ARGV[2 * i + 3]
  local reply = 'y'
  if step == TAKE then
    reply = take(key, claim, done)
  else
    local value = pcall('GET', key)
    if step == COMPLETE and (value == claim or not value) then
      call('SET', key, done, 'PX', retention)
    elseif value ~= claim then
      if step ~= COMPLETE or value ~= done then reply = 'n' end
    elseif step == RENEW then
      call('PEXPIRE', key, lease)
    else
      call('DEL', key)
    end
  end
  replies[i] = reply
end
return table.concat(replies)
