"""The `rolloutd` command with its fencing broken on purpose, to show that the checker can fail."""

from rolloutd.buffer.store import scripts
from rolloutd.cli import main


def without(script, *checks):
    for check in checks:
        assert check in script
        script = script.replace(check, "false")
    return script


if __name__ == "__main__":
    scripts.LEASE = scripts.LEASE.replace("local allowed = holder == token", "local allowed = true")
    scripts.COMMIT = without(
        scripts.COMMIT,
        'redis.call("GET", owner) ~= token',
        "number <= last",
        "number ~= last + 1",
        'not redis.call("ZSCORE", group.from, group.id)',
    )
    main()
