"""What the services need from a model besides its weights: the tokenizer and a few sizes."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rolloutd.errors import SetupError, brief
from rolloutd.model.vision import Vision

if TYPE_CHECKING:
    from transformers import AddedToken, PreTrainedTokenizerBase

NEEDS_TRUST = "it needs its own code. If you trust that, set trust_remote_code: true in the config."

DECODED_AT_ONCE = 4096
"""So many tokens take a millisecond or two to decode, which is not worth a thread."""


@dataclass(frozen=True)
class ModelFiles:
    tokenizer: "PreTrainedTokenizerBase"
    vocab_size: int
    context_length: int | None
    eos_ids: frozenset[int]
    experts_per_token: int | None
    trusts_code: bool = False  # The model's own Python files may be run.
    vision: Vision = field(default_factory=lambda: Vision("", {}, trusts_code=False))

    @cached_property
    def added_tokens(self) -> dict[int, "AddedToken"]:
        """By id. The tokenizer would build this anew for each look."""
        return dict(self.tokenizer.added_tokens_decoder)

    @cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(number for number, token in self.added_tokens.items() if token.special)

    def decode(self, ids: Sequence[int], *, special_tokens: bool = False) -> str:
        # The backend is several times faster, and in a batch it lets other threads run.
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        if backend is None:
            return str(self.tokenizer.decode(list(ids), skip_special_tokens=not special_tokens))
        if len(ids) > DECODED_AT_ONCE:
            return str(backend.decode_batch([list(ids)], not special_tokens)[0])
        return str(backend.decode(list(ids), not special_tokens))

    def check_ids(self, ids: Sequence[int]) -> None:
        """Raises ValueError for an id that the model lacks. One such id can kill a server."""
        for extreme in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= extreme < self.vocab_size:
                raise ValueError(
                    f"token id {extreme} is outside the model's vocabulary of {self.vocab_size}"
                )


def load_model_files(model: str, trust_remote_code: bool = False) -> ModelFiles:
    """Loads from a folder or the Hugging Face hub. Unless trusted, the model's code is not run."""
    if Path(model).is_absolute() and not Path(model).is_dir():
        raise SetupError(
            f"the model folder {model} does not exist. Under Compose, a folder outside CONFIG_DIR "
            "must be in DATA_DIR, and have an absolute path."
        )

    try:
        config = _read_config(model)
        generation = _read_json(model, "generation_config.json")
        tokenizer = _load_tokenizer(model, trust_remote_code)
        of_processor = _read_json(model, "chat_template.json").get("chat_template")
    except Exception as error:  # transformers and the hub raise many unrelated types.
        raise SetupError(f"cannot load the model '{model}': {brief(error)}") from error

    vision = Vision(model, config, trusts_code=trust_remote_code)
    tokenizer.chat_template = tokenizer.chat_template or of_processor
    config |= config.get("text_config", {})
    eos = (config.get("eos_token_id"), generation.get("eos_token_id"), tokenizer.eos_token_id)
    return ModelFiles(
        tokenizer=tokenizer,
        vocab_size=config.get("vocab_size") or len(tokenizer),
        context_length=config.get("max_position_embeddings") or config.get("n_positions"),
        eos_ids=frozenset(
            i for ids in eos if ids is not None for i in (ids if isinstance(ids, list) else [ids])
        ),
        experts_per_token=config.get("num_experts_per_tok"),
        trusts_code=trust_remote_code,
        vision=vision,
    )


def text_config(model: str) -> dict[str, Any]:
    """The config of a folder or a hub model, with its text model's settings at the top level."""
    config = _read_config(model)
    return {**config.get("text_config", {}), **config}


def own_class(model: str, file: str, auto_class: str) -> str | None:
    """The class in the model's own code that `file` names in place of this one, if any."""
    auto_map = _read_json(model, file).get("auto_map") or {}
    named = auto_map.get(auto_class) if isinstance(auto_map, dict) else auto_map
    return next(filter(None, named), None) if isinstance(named, list) else named


def _load_tokenizer(model: str, trusts_code: bool) -> "PreTrainedTokenizerBase":
    """Takes `tokenizer.json` as it is, unless there is none or the model's own class is trusted.

    AutoTokenizer rebuilds the tokenizer from its class's defaults. For some models that splits text
    otherwise than in training, and than in a server. It also imports torch, which takes seconds.
    """
    import transformers

    own = own_class(model, "tokenizer_config.json", "AutoTokenizer")
    exact = _find(model, "tokenizer.json") and not (own and trusts_code)
    loader: Any = transformers.PreTrainedTokenizerFast if exact else transformers.AutoTokenizer
    try:
        tokenizer: PreTrainedTokenizerBase = loader.from_pretrained(
            model, trust_remote_code=trusts_code
        )
    except Exception as error:
        if own and not trusts_code:
            raise ValueError(NEEDS_TRUST) from error
        raise
    return tokenizer


def _read_config(model: str) -> dict[str, Any]:
    if not (config := _read_json(model, "config.json")):
        raise FileNotFoundError("no folder or hub model of that name has a config.json")
    return config


def _read_json(model: str, name: str) -> dict[str, Any]:
    path = _find(model, name)
    return json.loads(Path(path).read_bytes()) if path else {}


def _find(model: str, name: str) -> str | None:
    from transformers.utils.hub import cached_file

    return cached_file(model, name, _raise_exceptions_for_missing_entries=False)
