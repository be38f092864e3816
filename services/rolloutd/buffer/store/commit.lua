-- Applies one step of the scheduler: all of it or none of it, and at most once.
--
-- KEYS  owner, sequence, run, groups, batches (see keys.py)
-- ARGV  fencing token, commit number, the run's record, changes
--
-- `changes` is JSON. Ids are strings, and an absent `record` deletes.
--   groups:  [{id, record?, from?, to?, payloads, unused: [name]}]
--            from and to are status keys; payloads is the group's payload key
--   batches: [{step, record?}]
--
-- Returns "ok", or why nothing was changed.

local owner, sequence, run, groups, batches = unpack(KEYS)
local token, number = ARGV[1], tonumber(ARGV[2])
local changes = cjson.decode(ARGV[4])

if redis.call("GET", owner) ~= token then
  return "this process no longer holds the run's lease"
end
local last = tonumber(redis.call("GET", sequence) or "0")
if number <= last then
  return "ok" -- A retry, after the reply was lost.
end
if number ~= last + 1 then
  return "Redis has lost commits after number " .. last
end

-- A script cannot roll back, so everything is checked before the first write.
for _, group in ipairs(changes.groups) do
  if group.from and not redis.call("ZSCORE", group.from, group.id) then
    return "group " .. group.id .. " is not in " .. group.from
  end
end

redis.call("SET", sequence, ARGV[2])
redis.call("SET", run, ARGV[3])

for _, group in ipairs(changes.groups) do
  if group.from ~= group.to then
    if group.from then redis.call("ZREM", group.from, group.id) end
    if group.to then redis.call("ZADD", group.to, group.id, group.id) end
  end
  if group.record then
    redis.call("HSET", groups, group.id, group.record)
    for _, name in ipairs(group.unused) do
      redis.call("HDEL", group.payloads, name)
    end
  else
    redis.call("HDEL", groups, group.id)
    redis.call("UNLINK", group.payloads)
  end
end

for _, batch in ipairs(changes.batches) do
  if batch.record then
    redis.call("HSET", batches, batch.step, batch.record)
  else
    redis.call("HDEL", batches, batch.step)
  end
end

return "ok"
