#!lua flags=allow-oom
-- Applies one step of the scheduler: all of it or none of it, and at most once. It runs even when
-- Redis is full, since taking a batch is what frees memory.
--
-- KEYS  owner, sequence, run, groups (see keys.py), and a key that never exists. That one makes a
--       cluster refuse the script while the run's slot moves. Otherwise the script could fail
--       half-way, at an undeclared key that has moved.
-- ARGV  fencing token, commit number, the run's record, changes, then any number of group lists
--
-- The changes and the lists are MessagePack. Ids are strings, and an absent `record` deletes.
--   entries:  [{key, field, record?}], for the hashes other than groups
--   prompts:  {key, staged, fields}, if the hash `staged` with so many fields replaces the hash `key`
--   a list:   [{id, record?, from?, to?}], where from and to are status keys
--
-- Returns "ok", or why nothing was changed.

local owner, sequence, run, groups = unpack(KEYS)
local token, number = ARGV[1], tonumber(ARGV[2])
local changes = cmsgpack.unpack(ARGV[4])
changes.groups = {}
for place = 5, #ARGV do
  for _, group in ipairs(cmsgpack.unpack(ARGV[place])) do table.insert(changes.groups, group) end
end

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
local prompts = changes.prompts
if prompts and prompts.fields > 0 and prompts.fields ~= redis.call("HLEN", prompts.staged) then
  return "the staged prompts are not the ones that were written"
end
for _, group in ipairs(changes.groups) do
  if group.from and not redis.call("ZSCORE", group.from, group.id) then
    return "group " .. group.id .. " is not in " .. group.from
  end
end

local function put(key, field, record)
  if record then redis.call("HSET", key, field, record) else redis.call("HDEL", key, field) end
end

redis.call("SET", sequence, ARGV[2])
redis.call("SET", run, ARGV[3])

for _, group in ipairs(changes.groups) do
  if group.from ~= group.to then
    if group.from then redis.call("ZREM", group.from, group.id) end
    if group.to then redis.call("ZADD", group.to, group.id, group.id) end
  end
  put(groups, group.id, group.record)
end

if prompts then
  redis.call("UNLINK", prompts.key)
  if prompts.fields > 0 then
    redis.call("RENAME", prompts.staged, prompts.key)
    redis.call("PERSIST", prompts.key)
  end
end

for _, entry in ipairs(changes.entries) do put(entry.key, entry.field, entry.record) end

return "ok"
