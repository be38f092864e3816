"""Where the two services listen, who may call them, and what they run on."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from rolloutd.config.section import ConfigPath, Seconds, Section, ServerUrls, config_folder
from rolloutd.system.channels import is_token

Port = Annotated[int, Field(ge=0, le=65535)]

DEFAULT_TOLERANCE = 0.5

# Servers draw their own from 22000 up, and outgoing connections get those from 32768.
ENGINE_PORTS = range(20_000, 22_000)
"""Where the engines that a node launches listen."""


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _reachable(host: str) -> str:
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def _fits_a_header(token: SecretStr) -> SecretStr:
    if not token or not is_token(token.get_secret_value()):
        raise ValueError("must be visible ASCII characters, with no spaces")
    return token


Token = Annotated[SecretStr, AfterValidator(_fits_a_header)]


class Tls(Section):
    """PEM files. Whatever listens reads `cert` and `key`, and inference services read `ca`."""

    cert: ConfigPath
    """The PEM certificate of a service that listens."""
    key: ConfigPath
    """Its PEM key."""
    ca: ConfigPath | None = None
    """The PEM file by which inference services check the buffer."""
    server_name: str | None = None
    """The name in the buffer's certificate, if they call another address."""


class Buffer(Section):
    host: str = "127.0.0.1"
    """The address to listen on."""
    grpc_port: Port = 50051
    """For trainers and inference services. 0 takes any free port."""
    http_port: Port = 8000
    """For the dashboard, REST and metrics."""
    allow_anonymous: bool = False
    """Lets either service listen beyond loopback with no `token`."""
    allowed_hosts: tuple[str, ...] = ()
    """The host names under which the HTTP port may be called with no token."""

    def local_address(self, port: int) -> str:
        """How a process on the buffer's machine reaches one of its ports."""
        return join_address(_reachable(self.host), port)


class Checkpoints(Section):
    dir: ConfigPath | None = None
    """Their folder. Unset means `state_dir/checkpoints`."""
    keep: PositiveInt = 5
    """How many of one numbered series, such as `step-N`, are kept."""


def _folder_or_bucket(text: str, info: ValidationInfo) -> str:
    if "://" not in text:
        return str(config_folder(info) / Path(text).expanduser())
    if not re.fullmatch(r"s3://[\w.-]+(/[^/?#]+)*/?", text):
        raise ValueError("must be a folder, or s3://BUCKET/PREFIX with no credentials or options")
    return text.rstrip("/")


class History(Section):
    """Every finished rollout is kept, in the folder `dir/RUN`."""

    dir: Annotated[str, Field(min_length=1), AfterValidator(_folder_or_bucket)] | None = None
    """The history lies in `dir/RUN`, a folder or an `s3://` URL. Unset means
    `state_dir/history`."""
    max_gb: float = Field(20, gt=0, le=1e9)
    """The size past which the history [shrinks](history.md#its-bounds)."""
    writers: int | None = Field(None, gt=0, le=64)
    """The most processes that encode it. Unset means the buffer's cores less one, up to 16."""
    search_timeout_s: Seconds = 60
    """A query's time limit."""
    search_memory_gb: float = Field(2, ge=0.01, le=1e4)
    """A query's memory limit."""


class Export(Section):
    """Every delivered batch is written to a file."""

    dir: ConfigPath
    """The files' folder."""
    format: Literal["parquet", "jsonl"] = "parquet"
    """The files' format."""
    include: tuple[Literal["filtered", "failed"], ...] = ()
    """Rejected groups to write too."""


class WeightsCheck(Section):
    """How a worker makes sure that new weights are really in force."""

    names: bool = True
    """Whether the tensors' names are checked."""
    tolerance: PositiveFloat | None = DEFAULT_TOLERANCE
    """The largest gap in logprobs. `null` also drops the check that a load changed the weights."""


class Endpoint(Section):
    """Where agents call an inference service as they would call OpenAI or Anthropic."""

    host: str = "127.0.0.1"
    """The address to listen on."""
    port: Port = 0
    """0 takes any free port."""
    advertised_host: str | None = None
    """The host that agents call, if it is not `host`."""

    def url_at(self, port: int) -> str:
        """As agents are told it."""
        return f"http://{join_address(self.advertised_host or _reachable(self.host), port)}"

    @field_validator("advertised_host")
    @classmethod
    def _only_a_host(cls, host: str | None) -> str | None:
        if host is not None and not re.fullmatch(
            r"[\w.-]+|[\da-fA-F]*:[\da-fA-F]*:[\da-fA-F:.]*", host
        ):
            raise ValueError("must be a host's name or address, with no scheme or port")
        return host


class Inference(Section):
    engine: Literal["auto", "sglang", "vllm", "transformers"] = "auto"
    """With a GPU, `auto` takes the first that is installed."""
    buffer_address: str | None = None
    """The buffer's `host:port`, or several with commas between. Unset means the buffer on this
    machine."""
    host: str = "127.0.0.1"
    """The address for probes and metrics."""
    http_port: Port | None = None
    """Their port. If unset, none are served."""
    urls: ServerUrls = ()
    """The servers to attach to. With none, the service launches its own."""
    api_key: SecretStr | None = None
    """The servers' `--api-key`."""
    admin_api_key: SecretStr | None = None
    """SGLang's `--admin-api-key`."""
    tensor_parallel_size: PositiveInt = 1
    """GPUs for each launched server."""
    sglang_command: tuple[str, ...] = ()
    """Replaces `python -m sglang.launch_server`."""
    sglang_args: tuple[str, ...] = ()
    """More flags for each launched SGLang server."""
    vllm_command: tuple[str, ...] = ()
    """Replaces `vllm serve`."""
    vllm_args: tuple[str, ...] = ()
    """More flags for each launched vLLM server."""
    lora: bool = False
    """Workers serve a [LoRA adapter](weights.md#lora), and an update sends only that."""
    memory_saver: bool = False
    """Lets workers release their memory, on [shared GPUs](training.md#shared-gpus)."""
    start_released: bool = False
    """A new run's workers release their memory once started. It implies `memory_saver`."""
    weights_check: WeightsCheck = WeightsCheck()
    """[The checks](weights.md#the-checks) that new weights are in force."""
    max_concurrency: PositiveInt | None = None
    """The rollouts that a worker runs at once. Unset means [as many as
    fit](engines.md#how-many-rollouts-a-worker-takes)."""
    slow_worker_factor: Annotated[float, Field(gt=1)] | None = 5
    """A worker so many times slower than the others is [set
    aside](engines.md#when-a-worker-goes-wrong). `null` keeps it, as unlike GPUs may need."""
    startup_timeout_s: Seconds | None = None
    """How long a server may take to come up. Unset means 1,800 if launched, and 10 if attached."""
    load_timeout_s: Seconds = 1_800
    """How long a worker may take to fetch a delta, load weights, or release or restore memory. A
    launched server that overruns is restarted."""
    request_timeout_s: Seconds = 300
    """A longer request to an engine is aborted, and its rollout continues in a new one."""
    abort_timeout_s: Seconds = 10
    """A worker that ignores an abort for this long counts as failed."""
    judge_processes: PositiveInt = 2
    """The processes for one task's judge and filter, on each node."""
    judge_timeout_s: Seconds = 30
    """The limit for a call of a filter, or of a judge with no `timeout_s`. `code` and `script` have
    their own."""
    endpoint: Endpoint = Endpoint()
    """[The endpoint for agents](endpoint.md#from-a-container)."""
    max_programs: PositiveInt | None = None
    """How many programs, sandboxed agents and class agents live at once on a node. Unset means 8
    for each usable core."""

    @property
    def launch_timeout_s(self) -> float:
        """A server may have to download a model and capture CUDA graphs."""
        return self.startup_timeout_s or 1_800

    @property
    def attach_timeout_s(self) -> float:
        return self.startup_timeout_s or 10

    @property
    def saves_memory(self) -> bool:
        return self.memory_saver or self.start_released

    @property
    def broadcast_grace_s(self) -> float:
        """How long a broadcast that nobody waits for any more may take to end by itself."""
        return 3 * self.abort_timeout_s

    @field_validator("sglang_command", "sglang_args", "vllm_command", "vllm_args", mode="before")
    @classmethod
    def _numbers_are_words(cls, words: object) -> object:
        return [str(word) for word in words] if isinstance(words, list) else words

    @model_validator(mode="after")
    def _urls_are_servers(self) -> Self:
        if self.urls and self.engine == "transformers":
            raise ValueError("urls name servers, but the transformers engine has none")
        return self
