"""What the simulated server is like, and what can be made to go wrong with it."""

from msgspec import Struct
from msgspec.structs import replace


class Settings(Struct, frozen=True, kw_only=True):
    """The default timings model a 7B model on one H100, on paper."""

    model_path: str = "simulated"
    api_key: str | None = None
    admin_api_key: str | None = None
    context_length: int = 32_768
    max_running_requests: int = 256
    max_queued_requests: int | None = None
    max_total_tokens: int = 950_000
    incremental_streaming_output: bool = False
    enable_memory_saver: bool = False
    enable_lora: bool = False
    max_lora_rank: int = 64
    scores_prompts: bool = False  # Its logprobs are made up, so no trainer's model would agree.
    gives_checksums: bool = True  # SGLang gives none for some quantized models.
    sampling_mask_max_tokens: int = 4_096
    pp_size: int = 1
    dp_size: int = 1
    keep_alive_s: float = 5.0
    expert_layers: int = 0  # 0 for a dense model.
    experts: int = 64

    step_s: float = 6e-3
    step_s_per_request: float = 3e-5
    step_s_per_context_token: float = 22e-9
    prefill_s_per_token: float = 3e-5
    load_s: float = 0.0
    speedup: float = 1.0  # Simulated seconds in one real second.
    real_time_s: float | None = None  # See `Clock`.

    # A response has median_tokens * exp(a + b) tokens, with a drawn for the prompt and b for it.
    median_tokens: float = 466
    prompt_sigma: float = 0.20
    rollout_sigma: float = 0.72
    fixed_lengths: bool = False  # A prompt and a seed give one length, whatever the weights.

    def slowed(self, factor: float) -> "Settings":
        """An engine at which decoding and prefill take `factor` times as long."""
        return replace(
            self,
            step_s=factor * self.step_s,
            step_s_per_request=factor * self.step_s_per_request,
            step_s_per_context_token=factor * self.step_s_per_context_token,
            prefill_s_per_token=factor * self.prefill_s_per_token,
        )


class Faults(Struct, kw_only=True, forbid_unknown_fields=True):
    """A count applies to that many of the next calls. Delays are real seconds."""

    hang_requests: int = 0  # Accepted, and never answered.
    fail_requests: int = 0  # Answered with 500.
    drop_requests: int = 0  # The connection is closed.
    empty_requests: int = 0  # Aborted at once, with no tokens.
    null_logprobs: bool = False  # As SGLang sends NaN.
    logprob_error: float = 0.0  # Added to the logprob of each sampled token.
    fail_on_token: int | None = None  # A request whose input holds this id is answered with 500.
    crash_on_token: int | None = None  # A request whose input holds this id ends the server.
    slowdown: float = 1.0  # Each decode step takes this many times as long.
    hold_next_at: list[int] = []  # The next requests each stop at so many tokens, until aborted.
    hold_all_at: int | None = None  # So does every other request, until aborted or this is unset.
    ignore_aborts: int = 0
    ignore_disconnects: bool = False
    bare_aborts: bool = False  # An aborted request's reply has no logprobs and no counts.
    arrival_delay_s: float = 0.0
    reply_delay_s: float = 0.0
    fail_updates: int = 0  # A weight update breaks half-way.
    spoil_updates: int = 0  # A weight update reports success, and leaves garbage.
    miss_updates: int = 0  # A load from a folder reports success, and changes nothing.
    hang_updates: bool = False  # An update, from disk or a broadcast, waits while this is set.
    skip_tensors: bool = False  # A broadcast or an adapter's load succeeds, and changes nothing.
    fail_restores: int = 0  # Released memory cannot be taken back.

    def fires(self, name: str) -> bool:
        remaining: int = getattr(self, name)
        setattr(self, name, max(0, remaining - 1))
        return remaining > 0
