"""Each part on a host of its own, as Compose would start it. Run with `make test-hosts`."""
