#!lua flags=allow-oom
-- Applies one step of the scheduler: all of it or none of it, and at most once. It runs even when
-- Redis is full, since taking a batch is what frees memory.
--
-- KEYS  owner, sequence, run, groups, trash, staged, pending (see keys.py)
-- ARGV  fencing token, commit number, the run's record, changes, then any number of group lists
--
-- The changes and the lists are MessagePack. Ids are strings, and an absent `record` deletes.
--   entries:  [{key, field, record?}], for the hashes other than groups
--   keep:     true to put unused payloads in the trash, as a checkpoint or a call may be reading them
--   adopted:  the number of staged payloads, if the groups name them
--   ahead:    true if the payloads went ahead of the script's transaction, listed in pending
--   prompts:  {key, staged, fields}, if the hash `staged` with so many fields replaces the hash `key`
--   a list:   [{id, record?, from?, to?, payloads, written: [name], unused: [name]}]
--             from and to are status keys; payloads is the group's payload key
--
-- Returns "ok", or why nothing was changed.

local owner, sequence, run, groups, trash, staged, pending = unpack(KEYS)
local token, number = ARGV[1], tonumber(ARGV[2])
local changes = cmsgpack.unpack(ARGV[4])
changes.groups = {}
for place = 5, #ARGV do
  for _, group in ipairs(cmsgpack.unpack(ARGV[place])) do table.insert(changes.groups, group) end
end

-- Runs a command on each of this commit's entries in pending. Returns whether all were there.
local function on_pending(command)
  local whole = true
  for _, group in ipairs(changes.ahead and changes.groups or {}) do
    for _, name in ipairs(group.written) do
      if redis.call(command, pending, group.id .. " " .. name) == 0 then whole = false end
    end
  end
  return whole
end

-- The payloads were written just before this script. Take back those that no record names.
local function refuse(reason)
  for _, group in ipairs(changes.groups) do
    local stored = #group.written > 0 and redis.call("HGET", groups, group.id)
    local record = stored and cjson.decode(stored) or { prompt = "", rollouts = {} }
    local named = { [record.prompt] = true }
    for _, rollout in ipairs(record.rollouts) do
      if rollout.payload then named[rollout.payload] = true end
      for piece = 1, rollout.pieces or 0 do named[rollout.payload .. "+" .. piece - 1] = true end
    end
    for _, name in ipairs(group.written) do
      if not named[name] then redis.call("HDEL", group.payloads, name) end
    end
  end
  on_pending("SREM")
  return reason
end

if redis.call("GET", owner) ~= token then
  return refuse("this process no longer holds the run's lease")
end
local last = tonumber(redis.call("GET", sequence) or "0")
if number <= last then
  return "ok" -- A retry, after the reply was lost.
end
if number ~= last + 1 then
  return refuse("Redis has lost commits after number " .. last)
end

-- A script cannot roll back, so everything is checked before the first write.
if changes.adopted and changes.adopted ~= redis.call("SCARD", staged) then
  return refuse("the staged payloads are not the ones that were written")
end
local prompts = changes.prompts
if prompts and prompts.fields > 0 and prompts.fields ~= redis.call("HLEN", prompts.staged) then
  return refuse("the staged prompts are not the ones that were written")
end
if not on_pending("SISMEMBER") then
  return refuse("Redis has lost payloads that went ahead of the commit")
end
for _, group in ipairs(changes.groups) do
  if group.from and not redis.call("ZSCORE", group.from, group.id) then
    return refuse("group " .. group.id .. " is not in " .. group.from)
  end
end

redis.call("SET", sequence, ARGV[2])
redis.call("SET", run, ARGV[3])
if changes.adopted then redis.call("UNLINK", staged) end
on_pending("SREM")

for _, group in ipairs(changes.groups) do
  if group.from ~= group.to then
    if group.from then redis.call("ZREM", group.from, group.id) end
    if group.to then redis.call("ZADD", group.to, group.id, group.id) end
  end
  if group.record then
    redis.call("HSET", groups, group.id, group.record)
  else
    redis.call("HDEL", groups, group.id)
  end
  if changes.keep then
    for _, name in ipairs(group.unused) do redis.call("SADD", trash, group.id .. " " .. name) end
  elseif group.record then
    for _, name in ipairs(group.unused) do redis.call("HDEL", group.payloads, name) end
  else
    redis.call("UNLINK", group.payloads)
  end
end

if prompts then
  redis.call("UNLINK", prompts.key)
  if prompts.fields > 0 then
    redis.call("RENAME", prompts.staged, prompts.key)
    redis.call("PERSIST", prompts.key)
  end
end

for _, entry in ipairs(changes.entries) do
  if entry.record then
    redis.call("HSET", entry.key, entry.field, entry.record)
  else
    redis.call("HDEL", entry.key, entry.field)
  end
end

return "ok"
