#!lua flags=allow-oom
-- Deletes some of the payloads that a set lists as "GROUP_ID NAME".
--
-- KEYS  owner, the set (trash, staged or pending)
-- ARGV  fencing token, the payload key without its group id
--
-- Returns how many it deleted: 0 when it is done, or when the caller has lost the run.

if redis.call("GET", KEYS[1]) ~= ARGV[1] then
  return 0
end
local members = redis.call("SPOP", KEYS[2], 1000)
for _, member in ipairs(members) do
  local group_id, name = member:match("(%d+) (.*)")
  redis.call("HDEL", ARGV[2] .. group_id, name)
end
return #members
