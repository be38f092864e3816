"""Places the trainer and the engines on this machine's GPUs, starts them, and watches them.

If a rank fails or the services end, everything stops. Nothing outlives this process.
"""

import os
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from rolloutd.config import Config
from rolloutd.config.strategy import STRATEGIES
from rolloutd.config.train import Train
from rolloutd.errors import Error, SetupError
from rolloutd.inference.engines.gpus import showing_only, visible_gpus
from rolloutd.system.cores import usable_cores
from rolloutd.trainer.services import Services, last_words, services, start

_STOP_GRACE_S = 10


class Placement(NamedTuple):
    trainer: list[str]
    engines: list[str]

    @property
    def is_shared(self) -> bool:
        return bool(self.engines) and self.trainer == self.engines


def place(gpus: list[str], ranks: int | None, strategy: str, *, with_engines: bool) -> Placement:
    """`with_engines` says that this command launches the engines too."""
    if not gpus:
        return Placement([], [])
    if ranks and ranks > len(gpus):
        raise SetupError(f"train.ranks is {ranks}, but only {len(gpus)} GPUs are visible")
    if not with_engines:
        return Placement(gpus[:ranks], [])
    if STRATEGIES[strategy].shares_gpus and ranks in (None, len(gpus)):
        return Placement(gpus, gpus)
    count = ranks or max(1, len(gpus) // 2)
    if count == len(gpus):
        raise SetupError(
            f"under {strategy} the engines need GPUs of their own, and the trainer takes all "
            f"{count}. Lower train.ranks, or use the strategy async, which shares them."
        )
    return Placement(gpus[:count], gpus[count:])


def launch(path: Path, config: Config, settings: Train, address: str | None, tls: bool) -> None:
    """With no `address`, it starts the services too."""
    with_engines = not (address or config.inference.urls)
    gpus = place(
        visible_gpus(), settings.ranks, config.production.strategy, with_engines=with_engines
    )
    world, env = len(gpus.trainer) or settings.ranks or 1, dict(os.environ)
    if gpus.is_shared:
        env["ROLLOUTD_INFERENCE__MEMORY_SAVER"] = "true"
    cores = usable_cores()
    if with_engines and not gpus.trainer:  # torch's idle threads spin, on cores that both need.
        env.setdefault("GOMP_SPINCOUNT", "5000")
        if not STRATEGIES[config.production.strategy].shares_gpus:  # Both compute all the time.
            cores = max(1, cores // 2)
            env.setdefault("OMP_NUM_THREADS", str(cores))
    with ExitStack() as stack:
        started = None
        if not address:
            log = settings.out / "services.log"
            started = stack.enter_context(services(path, env | showing_only(gpus.engines), log))
            address = started.address
            print(f"The buffer is at {address}, and the services' log is {log}", flush=True)
        meeting = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "ranks"
        command = ["train", str(path), "--address", address, "--meet", str(meeting)]
        env |= showing_only(gpus.trainer) | {"WORLD_SIZE": str(world)}
        env["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS") or str(max(1, cores // world))
        ranks = []
        for rank in map(str, range(world)):
            own_env = env | {"RANK": rank, "LOCAL_RANK": rank}
            process = start(command + ["--tls"] * tls, _STOP_GRACE_S, own_env)
            ranks.append(stack.enter_context(process))
        _watch(ranks, started)


def _watch(ranks: Sequence[subprocess.Popen[bytes]], started: Services | None) -> None:
    while (codes := [rank.poll() for rank in ranks]) != [0] * len(ranks):
        if started and started.process.poll() is not None:
            raise Error(f"the services have ended: {last_words(started.log)} (see {started.log})")
        for rank, code in enumerate(codes):
            if code:
                raise Error(f"the trainer's rank {rank} ended with status {code}")
        time.sleep(0.1)
