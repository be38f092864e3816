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
    key: ConfigPath
    ca: ConfigPath | None = None
    server_name: str | None = None


class Buffer(Section):
    host: str = "127.0.0.1"
    grpc_port: Port = 50051
    http_port: Port = 8000
    allow_anonymous: bool = False
    allowed_hosts: tuple[str, ...] = ()

    def local_address(self, port: int) -> str:
        """How a process on the buffer's machine reaches one of its ports."""
        return join_address(_reachable(self.host), port)


class Checkpoints(Section):
    dir: ConfigPath | None = None
    keep: PositiveInt = 5


def _folder_or_bucket(text: str, info: ValidationInfo) -> str:
    if "://" not in text:
        return str(config_folder(info) / Path(text).expanduser())
    if not re.fullmatch(r"s3://[\w.-]+(/[^/?#]+)*/?", text):
        raise ValueError("must be a folder, or s3://BUCKET/PREFIX with no credentials or options")
    return text.rstrip("/")


class History(Section):
    """Every finished rollout is kept, in the folder `dir/RUN`."""

    dir: Annotated[str, Field(min_length=1), AfterValidator(_folder_or_bucket)] | None = None
    max_gb: float = Field(20, gt=0, le=1e9)
    writers: int | None = Field(None, gt=0, le=64)  # None for one on each core but one, up to 16.
    search_timeout_s: Seconds = 60
    search_memory_gb: float = Field(2, ge=0.01, le=1e4)


class Export(Section):
    """Every delivered batch is written to a file."""

    dir: ConfigPath
    format: Literal["parquet", "jsonl"] = "parquet"
    include: tuple[Literal["filtered", "failed"], ...] = ()  # Such groups are written too.


class WeightsCheck(Section):
    """How a worker makes sure that new weights are really in force."""

    names: bool = True
    tolerance: PositiveFloat | None = DEFAULT_TOLERANCE


class Endpoint(Section):
    """Where agents call an inference service as they would call OpenAI or Anthropic."""

    host: str = "127.0.0.1"
    port: Port = 0
    advertised_host: str | None = None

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
    buffer_address: str | None = None
    host: str = "127.0.0.1"
    http_port: Port | None = None
    urls: ServerUrls = ()
    api_key: SecretStr | None = None
    admin_api_key: SecretStr | None = None
    tensor_parallel_size: PositiveInt = 1
    sglang_command: tuple[str, ...] = ()
    sglang_args: tuple[str, ...] = ()
    vllm_command: tuple[str, ...] = ()
    vllm_args: tuple[str, ...] = ()
    lora: bool = False
    memory_saver: bool = False
    start_released: bool = False
    weights_check: WeightsCheck = WeightsCheck()
    max_concurrency: PositiveInt | None = None
    slow_worker_factor: Annotated[float, Field(gt=1)] | None = 5
    startup_timeout_s: Seconds | None = None
    load_timeout_s: Seconds = 1_800
    request_timeout_s: Seconds = 300
    abort_timeout_s: Seconds = 10
    judge_processes: PositiveInt = 2
    judge_timeout_s: Seconds = 30
    endpoint: Endpoint = Endpoint()
    max_programs: PositiveInt | None = None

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
