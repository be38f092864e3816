"""Runs the example trainer under torchrun, with nothing listening beyond loopback."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
from pathlib import Path

import psutil

TRAINER = Path(__file__).parents[2] / "examples" / "grpo" / "train.py"


@contextlib.contextmanager
def torchrun(out, *arguments):
    """Leaving the block kills torchrun and both ranks."""
    out.mkdir(exist_ok=True)
    meeting = out / secrets.token_hex(4)  # torch's TCP store would listen on every interface.
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"),
        *("--rdzv-backend", "c10d", "--rdzv-conf", "store_type=file", "--local-addr", "127.0.0.1"),
        *("--rdzv-endpoint", f"{meeting}.agent", TRAINER, "--init-method", f"file://{meeting}"),
        *("--out", out, *map(str, arguments)),
    ]
    env = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(command, env=env) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                ranks = psutil.Process(process.pid).children(recursive=True)
                for member in (process, *ranks):
                    member.kill()


def read_log(out, rank):
    """The last entry of each step."""
    path = out / f"log-{rank}.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return {
        entry["step"]: entry for line in lines if line[-1] == "\n" for entry in [json.loads(line)]
    }
