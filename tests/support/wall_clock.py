"""A wall clock that a test can step, in processes that it starts.

    clock = WallClock(folder / "clock")
    subprocess.Popen(clock.command("rolloutd", "buffer", "run.yaml"))
    clock.step(-3600)

The step shows in `time.time` and `time.time_ns`. It does not reach C code, `datetime.now` or the
process's children. Processes that share a `WallClock` step together, like those of one machine.
"""

import importlib
import mmap
import runpy
import sys
import time
from array import array
from pathlib import Path
from types import SimpleNamespace


class WallClock:
    def __init__(self, path):
        self._path = Path(path).absolute()
        self._path.write_bytes(bytes(array("d", [0])))
        self._offset = _shared_offset(self._path)

    def command(self, module, *words):
        """Like `python -m module words`. A process that starts late gets the steps so far."""
        return [sys.executable, "-P", __file__, str(self._path), module, *map(str, words)]

    def step(self, seconds):
        """Takes effect at once. Steps add up."""
        self._offset[0] += seconds

    def now(self):
        return time.time() + self._offset[0]


def _shared_offset(path):
    with Path(path).open("r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("d")


def _follow(offset):
    # gRPC hands its deadlines to C as Unix time, so its Python must keep the clock that C has.
    for name in "rolloutd.client", "grpc._channel":
        importlib.import_module(name)
    real = SimpleNamespace(**vars(time))
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "grpc" and vars(module).get("time") is time:
            module.time = real
    time.time = lambda: real.time() + offset[0]
    time.time_ns = lambda: real.time_ns() + round(offset[0] * 1e9)


if __name__ == "__main__":
    _, clock_file, *sys.argv = sys.argv
    sys.path.insert(0, "")  # As `python -m` does.
    _follow(_shared_offset(clock_file))
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
