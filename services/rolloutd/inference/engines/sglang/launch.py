"""The SGLang servers that this service launches."""

import logging
import os
import secrets
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rolloutd.config import Config
from rolloutd.inference.engines import replies
from rolloutd.inference.engines.base import Engine
from rolloutd.inference.engines.gpus import split_gpus
from rolloutd.inference.engines.launched import Launched
from rolloutd.inference.engines.sglang import lora
from rolloutd.inference.engines.sglang.engine import SGLang
from rolloutd.inference.engines.sglang.flags import Layout, for_other_node, read_layout
from rolloutd.model.files import text_config

log = logging.getLogger(__name__)

_SAVE_GRAPHS = "SGLANG_MEMORY_SAVER_CUDA_GRAPH"


def launch(config: Config, gpus: list[str]) -> list[Engine]:
    layout, least = read_layout(config.inference), config.inference.tensor_parallel_size
    shares = [gpus] if layout.nodes > 1 else split_gpus(gpus, least, layout.gpus, "sglang_args")
    if layout.names_nccl_port and len(shares) > 1:
        log.warning(
            "several servers cannot share the --nccl-port of sglang_args; each gets its own"
        )
        layout = replace(layout, names_nccl_port=False)
    return [LaunchedSGLang(config, layout, share) for share in shares]


class LaunchedSGLang(Launched, SGLang):
    _ready_route = "/ready"
    _port_count = 2  # The second is for NCCL.

    def __init__(self, config: Config, layout: Layout, gpus: Sequence[str]) -> None:
        super().__init__(config, gpus)
        settings = config.inference
        admin_key = replies.key_in(settings.admin_api_key) or secrets.token_urlsafe()
        self._admin = replies.headers_for(admin_key)
        self._sets_nccl_port = layout.replicas == 1 and not layout.names_nccl_port
        program = settings.sglang_command or (sys.executable, "-m", "sglang.launch_server")
        flags, variables = _flags(config, layout), _variables(config)
        self._command = [*program, *flags]
        # The key goes in the environment, as every user of the machine can read a command line.
        self._env |= {"SGLANG_ADMIN_API_KEY": admin_key} | variables
        for node in range(1, layout.nodes):
            _ask_to_start(node, [*program, *for_other_node(flags, node)], variables)

    def _address_flags(self, ports: Sequence[str]) -> list[str]:
        return ["--port", ports[0], *["--nccl-port", ports[1]] * self._sets_nccl_port]


def _flags(config: Config, layout: Layout) -> list[str]:
    settings = config.inference
    wants_experts = any(task.return_routed_experts for task in config.all_tasks)
    flags = [
        *("--model-path", config.model, "--host", "127.0.0.1"),
        *("--tp-size", str(settings.tensor_parallel_size), "--incremental-streaming-output"),
        *["--trust-remote-code"] * config.trust_remote_code,
        *["--enable-return-routed-experts"] * wants_experts,
        *["--enable-memory-saver"] * settings.saves_memory,
        # Updates bring no weights for a draft model, so its own must survive a release.
        *["--enable-draft-weights-cpu-backup"] * (settings.saves_memory and layout.is_speculative),
    ]
    if settings.lora:
        model_config = text_config(config.model)
        flags += lora.launch_flags(model_config, is_installed_here=not settings.sglang_command)
    return [*flags, *settings.sglang_args]


def _variables(config: Config) -> dict[str, str]:
    variables = {}
    if config.inference.saves_memory:  # Without this, releasing CUDA graphs frees nothing.
        variables[_SAVE_GRAPHS] = os.environ.get(_SAVE_GRAPHS, "1")
    if config.production.keep_cache:  # Only a flush would drop the old weights' image embeddings.
        variables["SGLANG_VLM_CACHE_SIZE_MB"] = "0"
    return variables


def _ask_to_start(node: int, command: Sequence[str], variables: Mapping[str, str]) -> None:
    """The ranks of a server must agree on their flags, including those that the service adds."""
    words = [*(f"{name}={value}" for name, value in variables.items()), *command]
    log.warning("the server spans nodes. On node %d, run: %s", node, shlex.join(words))
