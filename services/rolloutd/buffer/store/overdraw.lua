#!lua flags=allow-oom
-- Writes one payload although Redis is full. Production stops then, so this is only for the tokens
-- that were already on their way.
--
-- KEYS  the group's payload key, pending
-- ARGV  name, payload, its entry in pending

redis.call("SADD", KEYS[2], ARGV[3])
return redis.call("HSET", KEYS[1], ARGV[1], ARGV[2])
