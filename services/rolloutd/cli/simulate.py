"""`rolloutd simulate`. It takes SGLang's launch flags, so it can be a run's `sglang_command`."""

import logging
from typing import Annotated

from typer import Context, Option

from rolloutd.cli.running import run_until_signal
from rolloutd.errors import Error
from rolloutd.model.files import load_model_files
from rolloutd.simulator.settings import Settings

log = logging.getLogger(__name__)

_DEFAULT = Settings()


def simulate(
    context: Context,
    model_path: Annotated[
        str | None, Option(help="The run's model, for its tokenizer. Weights are never read.")
    ] = None,
    host: str = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535)] = 30_000,
    api_key: str | None = None,
    admin_api_key: Annotated[str | None, Option(envvar="SGLANG_ADMIN_API_KEY")] = None,
    context_length: Annotated[int, Option(min=8)] = _DEFAULT.context_length,
    max_running_requests: Annotated[int, Option(min=1)] = _DEFAULT.max_running_requests,
    max_queued_requests: Annotated[int | None, Option(min=1)] = None,
    max_total_tokens: Annotated[int, Option(min=1)] = _DEFAULT.max_total_tokens,
    incremental_streaming_output: Annotated[bool, Option("--incremental-streaming-output")] = False,
    enable_return_routed_experts: Annotated[bool, Option("--enable-return-routed-experts")] = False,
    expert_layers: Annotated[int, Option(min=1, help="With the flag above.")] = 4,
    trust_remote_code: Annotated[bool, Option("--trust-remote-code")] = False,
    enable_memory_saver: Annotated[bool, Option("--enable-memory-saver")] = False,
    enable_lora: Annotated[bool, Option("--enable-lora")] = False,
    max_lora_rank: Annotated[int, Option(min=1)] = _DEFAULT.max_lora_rank,
    lora_target_modules: Annotated[str, Option(help="Accepted, and has no effect.")] = "all",
    max_loras_per_batch: Annotated[int, Option(help="Accepted, and has no effect.")] = 8,
    tp_size: Annotated[int, Option(help="Accepted, and has no effect.")] = 1,
    nccl_port: Annotated[int | None, Option(help="Accepted, and has no effect.")] = None,
    pp_size: Annotated[int, Option(min=1, help="Only reported.")] = 1,
    dp_size: Annotated[int, Option(min=1, help="Only reported.")] = 1,
    median_tokens: Annotated[
        float, Option(min=1, help="The median length of a response.")
    ] = _DEFAULT.median_tokens,
    prompt_sigma: Annotated[
        float, Option(min=0, help="The spread of log length between prompts.")
    ] = _DEFAULT.prompt_sigma,
    rollout_sigma: Annotated[
        float, Option(min=0, help="The spread of log length within a group.")
    ] = _DEFAULT.rollout_sigma,
    fixed_lengths: Annotated[
        bool, Option(help="Give a prompt and a seed one length, whatever the weights.")
    ] = _DEFAULT.fixed_lengths,
    load_s: Annotated[
        float, Option(min=0, help="Simulated seconds to load weights.")
    ] = _DEFAULT.load_s,
    speedup: Annotated[
        float, Option(min=0.001, help="Simulated seconds in one real second.")
    ] = _DEFAULT.speedup,
    real_time_s: Annotated[
        float | None,
        Option(min=0, help="Apply no speedup while idle, nor for this long after work begins."),
    ] = None,
) -> None:
    """Run a simulated SGLang server."""
    flags = dict(context.params)
    flags["expert_layers"] = expert_layers if enable_return_routed_experts else 0
    names = (name for name in Settings.__struct_fields__ if flags.get(name) is not None)
    settings = Settings(**{name: flags[name] for name in names})  # A flag has its setting's name.

    async def run() -> None:
        from rolloutd.simulator.server import serve
        from rolloutd.simulator.state import State

        files = load_model_files(model_path, trust_remote_code) if model_path else None
        state = State(settings, files)
        async with serve(state, host, port) as url:
            log.info("simulating SGLang on %s", url)
            await state.crashed.wait()
        raise Error(
            "a request held a token id outside the vocabulary, or the one of crash_on_token"
        )

    run_until_signal(run())
