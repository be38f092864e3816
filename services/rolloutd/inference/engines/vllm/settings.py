"""What a server was started with, and whether that serves a run exactly.

rolloutd's logprobs are after temperature, and before top-p and top-k. vLLM has no such mode. Its
processed logprobs are after both, and its raw ones before both, and a server has one mode for all
requests. So a mode is exact for a task only if the task does not use what sets the two apart.
"""

from collections.abc import Sequence
from functools import cached_property

import msgspec

from rolloutd.config import Config
from rolloutd.config.task import Sampling
from rolloutd.inference.engines.base import ServerInfo

PROCESSED, RAW = "processed_logprobs", "raw_logprobs"
BROADCAST_FLAGS = (
    *("--worker-extension-cls", "rolloutd.inference.engines.vllm.extension.Extension"),
    *("--weight-transfer-config.backend", "rolloutd"),
)

_COLDEST, _HOTTEST = 0.01, 2  # vLLM raises a lower temperature in silence, and refuses a higher.


class _Model(msgspec.Struct):
    model: str
    max_model_len: int
    logprobs_mode: str
    max_logprobs: int  # -1 for any number.
    return_sampling_mask: bool
    enable_sleep_mode: bool


class _Scheduler(msgspec.Struct):
    max_num_seqs: int  # Of each data-parallel rank.


class _Cache(msgspec.Struct):
    enable_prefix_caching: bool
    kv_cache_size_tokens: int | None  # Of each data-parallel rank.


class _Parallel(msgspec.Struct):
    world_size: int  # Of each data-parallel rank.
    data_parallel_size: int


class _Experts(msgspec.Struct):
    enable_return_routed_experts: bool
    compact_layers: bool


class _Lora(msgspec.Struct):
    target_modules: list[str] | None


class _Transfer(msgspec.Struct):
    backend: str


class _Config(msgspec.Struct):
    model_config: _Model
    scheduler_config: _Scheduler
    cache_config: _Cache
    parallel_config: _Parallel
    aux_output_config: _Experts
    lora_config: _Lora | None
    weight_transfer_config: _Transfer | None


class _Variables(msgspec.Struct, rename="upper"):
    vllm_max_stop_strings: int
    vllm_allow_runtime_lora_updating: bool


class ServerSettings(msgspec.Struct):
    config: _Config = msgspec.field(name="vllm_config")
    variables: _Variables = msgspec.field(name="vllm_env")

    def info(self, version: str) -> ServerInfo:
        config = self.config
        model, cache = config.model_config, config.cache_config
        dp_ranks, transfer = (
            config.parallel_config.data_parallel_size,
            config.weight_transfer_config,
        )
        can_receive = transfer and transfer.backend == BROADCAST_FLAGS[-1]
        lacks = "was not started with {}".format
        return ServerInfo(
            version,
            max_length=model.max_model_len,
            max_running=config.scheduler_config.max_num_seqs * dp_ranks,
            ranks=config.parallel_config.world_size * dp_ranks,
            release_obstacle="" if model.enable_sleep_mode else lacks("--enable-sleep-mode"),
            broadcast_obstacle="" if can_receive else lacks(" ".join(BROADCAST_FLAGS)),
            cache_tokens=(cache.kv_cache_size_tokens or 0) * dp_ranks * cache.enable_prefix_caching,
            dp_ranks=dp_ranks,
            started_with=model.model,
        )


class Needs:
    """What a run asks of its servers. Every request bans `banned_ids`, if the model has any."""

    def __init__(self, run: Config, banned_ids: Sequence[int]) -> None:
        self._run = run
        self._keeps_masks = any(task.sampling.keep_mask for task in run.all_tasks)
        self._top_logprobs = max(task.sampling.top_logprobs for task in run.all_tasks)
        self.experts = any(task.return_routed_experts for task in run.all_tasks)
        # The better one first. Nothing is trained on an evaluation, so any mode will do for that.
        samplings = [task.sampling for task in run.tasks]
        suits_raw = all(map(_suits_raw, samplings)) and not (banned_ids or self._keeps_masks)
        self.exact_modes = [PROCESSED] * all(map(_suits_processed, samplings)) + [RAW] * suits_raw

    @cached_property
    def fault(self) -> str:
        """Why no server could sample one of the run's tasks exactly, or nothing."""
        for task in self._run.all_tasks:
            sampling, is_trained, fault = task.sampling, task in self._run.tasks, ""
            if not (sampling.greedy or _COLDEST <= sampling.temperature <= _HOTTEST):
                fault = f"vLLM takes a temperature of 0, or from {_COLDEST} to {_HOTTEST}"
            elif sampling.keep_mask and sampling.top_logprobs:
                fault = "vLLM gives no top_logprobs over the whole vocabulary beside keep_mask"
            elif self._keeps_masks and not sampling.keep_mask and is_trained:
                fault = "vLLM keeps the mask for every task or for none. Set keep_mask here too."
            elif self._keeps_masks and not (sampling.top_k or sampling.greedy):
                fault = "vLLM needs a top_k in every task once one of them sets keep_mask"
            elif not self.exact_modes and is_trained and not _suits_processed(sampling):
                fault = (
                    "vLLM cannot give these logprobs from before top_p and top_k. Set "
                    "sampling.keep_mask: true, or leave out top_p and top_k."
                )
            if fault:
                return f"task {task.name}: {fault}"
        return ""

    @property
    def sampling_flags(self) -> list[str]:
        """Those with which a server gives this run's logprobs. There must be no `fault`."""
        return [
            *("--logprobs-mode", self.exact_modes[0]),
            *["--max-logprobs", str(self._top_logprobs)] * bool(self._top_logprobs),
            *["--return-sampling-mask"] * self._keeps_masks,
        ]

    def remedy(self, server: ServerSettings) -> str:
        """How the server must be started to serve this run, or nothing if it does."""
        model, experts = server.config.model_config, server.config.aux_output_config
        ways, mode = [], model.logprobs_mode
        if mode not in self.exact_modes:
            ways.append(f"with --logprobs-mode {self.exact_modes[0]}, as its {mode} would be wrong")
        if model.return_sampling_mask and not self._keeps_masks:
            ways.append("without --return-sampling-mask, as no task sets sampling.keep_mask")
        if self._keeps_masks and not model.return_sampling_mask:
            ways.append("with --return-sampling-mask, as a task sets sampling.keep_mask")
        if 0 <= model.max_logprobs < self._top_logprobs:
            ways.append(f"with --max-logprobs {self._top_logprobs}")
        if self.experts and (experts.compact_layers or not experts.enable_return_routed_experts):
            ways.append("with --enable-return-routed-experts, and without compact_layers")
        has_lora = server.config.lora_config and server.variables.vllm_allow_runtime_lora_updating
        if self._run.inference.lora and not has_lora:
            ways.append("with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1")
        return "; and ".join(ways)


def _suits_processed(sampling: Sampling) -> bool:
    return sampling.keep_mask or sampling.greedy or (sampling.top_p == 1 and not sampling.top_k)


def _suits_raw(sampling: Sampling) -> bool:
    is_shaped = sampling.min_tokens or sampling.frequency_penalty or sampling.presence_penalty
    return (sampling.greedy or sampling.temperature == 1) and not is_shaped
