"""The vLLM servers that this service launches."""

import argparse
import math
import os
import secrets
import sys
from collections.abc import Sequence
from pathlib import Path

from rolloutd.config import Config
from rolloutd.config.services import Inference
from rolloutd.errors import SetupError
from rolloutd.inference.engines import replies
from rolloutd.inference.engines.base import Engine
from rolloutd.inference.engines.gpus import split_gpus
from rolloutd.inference.engines.launched import Launched
from rolloutd.inference.engines.vllm.engine import VLLM
from rolloutd.inference.engines.vllm.settings import BROADCAST_FLAGS, Needs
from rolloutd.model.files import ModelFiles

_SIZES = {"tensor": "-tp", "pipeline": "-pp", "data": "-dp", "prefill-context": "-pcp"}


def launch(config: Config, model: ModelFiles, gpus: list[str]) -> list[Engine]:
    least = config.inference.tensor_parallel_size
    shares = split_gpus(gpus, least, _gpus_of_a_server(config.inference), "vllm_args")
    return [LaunchedVLLM(config, model, share) for share in shares]


class LaunchedVLLM(Launched, VLLM):
    _ready_route = "/health"

    def __init__(self, config: Config, model: ModelFiles, gpus: Sequence[str]) -> None:
        self._needs = Needs(config, model.vision.media_ids)
        if fault := self._needs.fault:
            raise SetupError(fault)
        super().__init__(config, gpus)
        key = replies.key_in(config.inference.api_key) or secrets.token_urlsafe()
        self._user = self._admin = replies.headers_for(key)
        program = config.inference.vllm_command
        program = program or (sys.executable, "-m", "vllm.entrypoints.cli.main", "serve")
        self._command = [*program, config.model, *_flags(config, self._needs)]
        # The key goes in the environment, as every user of the machine can read a command line.
        self._env |= _variables(config) | {"VLLM_API_KEY": key}
        self._env["VLLM_MAX_STOP_STRINGS"] = str(self.max_stop_strings)

    def _address_flags(self, ports: Sequence[str]) -> list[str]:
        return ["--host", "127.0.0.1", "--port", ports[0]]


def _flags(config: Config, needs: Needs) -> list[str]:
    inference = config.inference
    # Updates bring no weights for a draft model, so its own must survive a release.
    sleep = ["--sleep-preserve-parameter-names", "draft.*", "--enable-sleep-mode"]
    return [
        *("--tensor-parallel-size", str(inference.tensor_parallel_size)),
        *needs.sampling_flags,
        *("--middleware", "rolloutd.inference.engines.vllm.guard.Guard"),
        *BROADCAST_FLAGS,
        *("--enable-prompt-tokens-details", "--disable-uvicorn-access-log"),
        *["--trust-remote-code"] * config.trust_remote_code,
        *["--enable-return-routed-experts"] * needs.experts,
        *sleep * inference.saves_memory,
        *["--enable-lora", "--max-lora-rank", "64"] * inference.lora,
        *inference.vllm_args,
    ]


def _variables(config: Config) -> dict[str, str]:
    defaults = {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",  # /server_info runs pip.
        "VLLM_HOST_IP": "127.0.0.1",  # The server's processes meet there.
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_CUMEM_ENABLE": "0",  # As the trainer has it, for a broadcast.
    }
    paths = str(Path(__file__).with_name("bridge")), os.environ.get("PYTHONPATH")
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | {
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": str(int(config.inference.lora)),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }


def _gpus_of_a_server(inference: Inference) -> int:
    """It also refuses the flags that would take a server off this machine's loopback."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for kind, short in _SIZES.items():
        parser.add_argument(f"--{kind}-parallel-size", short, dest=kind, type=int, default=1)
    parser.set_defaults(tensor=inference.tensor_parallel_size)
    for name in "--host", "--port", "--uds", "--nnodes", "-n":
        parser.add_argument(name, dest="elsewhere", action="store_const", const=name)
    parser.add_argument("--api-key", action="store_true")
    words = [word.replace("_", "-") for flag in inference.vllm_args for word in flag.split("=", 1)]
    try:
        flags, _ = parser.parse_known_args(words)
    except argparse.ArgumentError as error:
        raise SetupError(f"inference.vllm_args: {error}") from None
    if flags.elsewhere:
        raise SetupError(
            f"inference.vllm_args cannot hold {flags.elsewhere}. Start such a server yourself, and "
            "name it in inference.urls."
        )
    if flags.api_key:
        raise SetupError("inference.vllm_args cannot hold --api-key. Set inference.api_key.")
    if min(sizes := [getattr(flags, kind) for kind in _SIZES]) < 1:
        raise SetupError("inference.vllm_args: a parallel size must be at least 1")
    return int(math.prod(sizes))
