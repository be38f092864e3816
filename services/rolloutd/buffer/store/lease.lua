#!lua flags=allow-oom
-- Takes, renews or gives up the right to schedule a run.
--
-- KEYS  owner
-- ARGV  action ("acquire", "seize", "renew" or "release"), fencing token
--
-- A token is "PROCESS:RANDOM:MILLISECONDS", with the length of the lease. A process may replace its
-- own earlier token, which fences off whatever it still had in flight. A lease that ran out is never
-- renewed: another process may have held it in between.
--
-- "seize" is for a process that knows that it is the only one. Its lease does not run out, so that a
-- step of the wall clock cannot end it.
--
-- Returns 1 on success, else 0.

local action, token = ARGV[1], ARGV[2]
local holder = redis.call("GET", KEYS[1])

local function length_of(some_token)
  return tonumber(some_token:match("^[^:]*:[^:]*:(%d+)$"))
end

local allowed = holder == token or action == "seize"
if action == "acquire" then
  allowed = not holder or holder:match("^[^:]*") == token:match("^[^:]*")
end
if not allowed then
  -- An expiry is a moment on the wall clock. If that has gone back, a dead holder would stay on.
  local length, left = holder and length_of(holder), redis.call("PTTL", KEYS[1])
  if action == "acquire" and length and (left < 0 or left > length) then
    redis.call("PEXPIRE", KEYS[1], length)
  end
  return 0
end

if action == "release" then
  redis.call("DEL", KEYS[1])
elseif action == "seize" or (action == "renew" and redis.call("PTTL", KEYS[1]) < 0) then
  redis.call("SET", KEYS[1], token)
else
  redis.call("SET", KEYS[1], token, "PX", length_of(token))
end
return 1
