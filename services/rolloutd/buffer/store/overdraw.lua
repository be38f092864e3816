#!lua flags=allow-oom
-- Writes one piece although Redis is full. Production stops then, so this is only for the tokens
-- that were already on their way.
--
-- KEYS  the group's pieces
-- ARGV  name, piece

return redis.call("HSET", KEYS[1], ARGV[1], ARGV[2])
