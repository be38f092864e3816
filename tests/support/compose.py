"""Resolves the compose file with no Docker engine, and runs its services as plain processes."""

import asyncio
import functools
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import rattler

from rolloutd.buffer.store.embedded import server_program

ROOT = Path(__file__).parents[2]
_TOOLS = ROOT / ".cache" / "tools"


@functools.cache
def _install_tools():
    async def fetch():
        specs, machine = ["docker-compose", "kubernetes-client"], rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], specs, virtual_packages=machine)
        await rattler.install(records, target_prefix=_TOOLS, show_progress=False)

    if not (_TOOLS / "bin" / "kubectl").exists():
        asyncio.run(fetch())


def tool(name, *words, **variables):
    """Runs one of conda-forge's programs in the repository, and gives its output."""
    _install_tools()
    env = {"PATH": os.environ["PATH"], "PWD": str(ROOT), "HOME": str(_TOOLS)} | variables
    return subprocess.check_output([_TOOLS / "bin" / name, *words], cwd=ROOT, env=env, text=True)


def resolve(*words, **variables):
    resolved = tool("docker-compose", *words, "config", "--format", "json", **variables)
    return json.loads(resolved)["services"]


class Service:
    """A resolved service, with this machine's programs in place of the image's.

    `swaps` maps pieces of its commands and variables to what they are here, such as a mount point
    to a folder.
    """

    def __init__(self, resolved, swaps):
        self._pattern, self._swaps = "|".join(map(re.escape, swaps)), swaps
        words = resolved["command"]
        self.command = self._local(words if words[0] == "redis-server" else ["rolloutd", *words])
        kind, *check = resolved["healthcheck"]["test"]
        if kind == "CMD-SHELL":
            program, rest = check[0].split(" ", 1)
            self.health_check = ["sh", "-c", f"{shlex.join(self._local([program]))} {rest}"]
        else:
            self.health_check = self._local(check)
        variables = resolved.get("environment", {}).items()
        self.variables = {name: self._swap(value) for name, value in variables if value is not None}

    def _swap(self, text):
        return re.sub(self._pattern, lambda found: self._swaps[found[0]], text)

    def _local(self, words):
        server = asyncio.run(server_program())
        programs = {
            "rolloutd": [sys.executable, "-m", "rolloutd"],
            "python": [sys.executable],
            "redis-server": [server],
            "redis-cli": [str(server).removesuffix("server") + "cli"],
        }
        return [*programs[words[0]], *map(self._swap, words[1:])]
