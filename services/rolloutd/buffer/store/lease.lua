#!lua flags=allow-oom
-- Takes, renews or gives up the right to schedule a run.
--
-- KEYS  owner
-- ARGV  action ("acquire", "seize", "renew" or "release"), fencing token, lease in milliseconds
--
-- A token is "PROCESS:RANDOM". A process may replace its own earlier token, which fences off
-- whatever it still had in flight. A lease that ran out is never renewed: another process may have
-- held it in between.
--
-- "seize" is for a process that knows that it is the only one.
--
-- Returns 1 on success, else 0.

local action, token = ARGV[1], ARGV[2]
local holder = redis.call("GET", KEYS[1])

local allowed = holder == token or action == "seize"
if action == "acquire" then
  allowed = not holder or holder:match("^[^:]*") == token:match("^[^:]*")
end
if not allowed then
  return 0
end

if action == "release" then
  redis.call("DEL", KEYS[1])
else
  redis.call("SET", KEYS[1], token, "PX", ARGV[3])
end
return 1
