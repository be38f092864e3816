"""A real Redis Cluster on loopback, which a test can fail over and reshard."""

import asyncio
import subprocess

import redis

from rolloutd.buffer.store.embedded import server_program
from tests.support.cluster import free_port
from tests.support.loop import until

SLOTS = 16384
PASSWORD = "of-the-cluster"


class RedisCluster:
    """Nodes go by their ports. Use it as a context manager."""

    def __init__(self, folder, shards=3, replicas=1, options=(), node_timeout_ms=1500):
        self.folder, self.shards, self.processes = folder, shards, {}
        self.ports = [free_port() for _ in range(shards * (1 + replicas))]
        self._bus_ports = {port: free_port() for port in self.ports}
        self._program = asyncio.run(server_program())
        self._options = [
            *("--bind", "127.0.0.1", "--save", "", "--appendonly", "yes", "--appendfsync", "no"),
            *("--requirepass", PASSWORD, "--masterauth", PASSWORD, "--cluster-enabled", "yes"),
            *("--cluster-node-timeout", node_timeout_ms, "--cluster-replica-validity-factor", 0),
            *("--cluster-allow-replica-migration", "no", "--repl-diskless-sync-delay", 0),
            *("--repl-ping-replica-period", 1, *options),
        ]
        hosts = ",".join(f"127.0.0.1:{port}" for port in self.ports[:2])
        self.url = f"redis+cluster://:{PASSWORD}@{hosts}"

    def __enter__(self):
        try:
            self._form()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for port in list(self.processes):
            self.kill(port)

    def _form(self):
        for port in self.ports:
            self.start(port)
        primaries = self.ports[: self.shards]
        for n, port in enumerate(primaries):
            first, end = (SLOTS * k // self.shards for k in (n, n + 1))
            self.ask(port, "CLUSTER", "ADDSLOTSRANGE", first, end - 1)
        for n, port in enumerate(self.ports):
            self.ask(port, "CLUSTER", "SET-CONFIG-EPOCH", n + 1)
        for n, port in enumerate(self.ports):
            for other in self.ports[:n]:
                self.ask(port, "CLUSTER", "MEET", "127.0.0.1", other, self._bus_ports[other])
        for n, port in enumerate(self.ports[self.shards :]):
            primary = self.id_of(primaries[n % self.shards])
            until(lambda: primary in self.ask(port, "CLUSTER", "NODES"))  # noqa: B023
            self.ask(port, "CLUSTER", "REPLICATE", primary)
        self.wait_until_whole()

    def node_url(self, port):
        return f"redis://:{PASSWORD}@127.0.0.1:{port}"

    def ask(self, port, *command):
        """Gives the raw reply."""
        with redis.Redis.from_url(self.node_url(port), protocol=2, socket_timeout=30) as node:
            node.response_callbacks.clear()
            return node.execute_command(*command)

    def id_of(self, port):
        return self.ask(port, "CLUSTER", "MYID")

    def start(self, port):
        (folder := self.folder / f"redis-{port}").mkdir(exist_ok=True)
        own = ["--port", port, "--cluster-port", self._bus_ports[port], "--logfile", "server.log"]
        command = [self._program, *map(str, own + self._options)]
        self.processes[port] = subprocess.Popen(command, cwd=folder)

        def answers():
            try:
                return self.ask(port, "PING")
            except redis.ConnectionError:
                return False

        until(answers)

    def kill(self, port):
        process = self.processes.pop(port)
        process.kill()
        process.wait()

    def slot_of(self, key):
        return self.ask(next(iter(self.processes)), "CLUSTER", "KEYSLOT", key)

    def shard_of(self, key):
        """The ports of the key's primary and of its replicas."""
        slot, ranges = self.slot_of(key), self.ask(next(iter(self.processes)), "CLUSTER", "SLOTS")
        [nodes] = [nodes for first, last, *nodes in ranges if first <= slot <= last]
        return [node[1] for node in nodes]

    def cut_clients(self):
        for port in self.processes:
            self.ask(port, "CLIENT", "KILL", "TYPE", "normal")

    def primaries(self):
        return [port for port in self.processes if self.ask(port, "ROLE")[0] == b"master"]

    def is_whole(self):
        """Whether all nodes agree on the map, and every replica is in step."""
        maps = set()
        for port in self.ports:
            role, ranges = self.ask(port, "ROLE"), self.ask(port, "CLUSTER", "SLOTS")
            if b"cluster_state:ok" not in self.ask(port, "CLUSTER", "INFO"):
                return False
            if role[0] == b"slave" and role[3] != b"connected":
                return False
            if role[0] == b"master" and not all(int(offset) for *_, offset in role[2]):
                return False
            if {node[1] for _, _, *nodes in ranges for node in nodes} != set(self.ports):
                return False
            maps.add(tuple((first, primary[1]) for first, _, primary, *_ in ranges))
        return len(maps) == 1

    def wait_until_whole(self):
        until(self.is_whole, timeout=60)

    def begin_move(self, key):
        """Opens the move of the key's slot to another shard, and gives both primaries."""
        slot, source = self.slot_of(key), self.shard_of(key)[0]
        target = next(port for port in self.primaries() if port != source)
        self.ask(target, "CLUSTER", "SETSLOT", slot, "IMPORTING", self.id_of(source))
        self.ask(source, "CLUSTER", "SETSLOT", slot, "MIGRATING", self.id_of(target))
        return source, target

    def move_keys(self, source, target, *keys):
        place = ("127.0.0.1", target, "", 0, 10_000)
        self.ask(source, "MIGRATE", *place, "AUTH", PASSWORD, "KEYS", *keys)

    def finish_move(self, key, source, target):
        slot = self.slot_of(key)
        while keys := self.ask(source, "CLUSTER", "GETKEYSINSLOT", slot, 100):
            self.move_keys(source, target, *keys)
        for port in target, source:
            self.ask(port, "CLUSTER", "SETSLOT", slot, "NODE", self.id_of(target))
        self.wait_until_whole()
