"""What `rolloutd train` does with the batches. The services read none of it."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from rolloutd.config.section import ConfigPath, Section

_Beta = Annotated[float, Field(ge=0, lt=1)]


class Correction(Section):
    """The arguments of `losses.importance_weights`."""

    per: Literal["token", "sequence"] = "token"
    outside: Literal["truncate", "mask"] = "truncate"
    bounds: tuple[Annotated[float, Field(ge=0, le=1)], Annotated[float, Field(ge=1)]] = (0, 2)


class Lora(Section):
    rank: PositiveInt = 16
    alpha: PositiveInt = 32
    modules: tuple[str, ...] = ()


class Train(Section):
    out: ConfigPath
    steps: PositiveInt
    batch_size: PositiveInt
    mini_batches: PositiveInt = 1

    loss: Literal["grpo", "dapo", "gspo", "cispo"] = "dapo"
    clip: tuple[NonNegativeFloat, NonNegativeFloat] | None = None
    advantages: Literal["grpo", "dr_grpo", "rloo", "opo", "reverse_kl"] = "grpo"
    correction: Correction | None = Correction()
    kl_weight: NonNegativeFloat = 0

    learning_rate: PositiveFloat = 1e-6
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: NonNegativeInt = 0
    betas: tuple[_Beta, _Beta] = (0.9, 0.999)
    weight_decay: NonNegativeFloat = 0
    max_grad_norm: PositiveFloat = 1
    lora: Lora | None = None

    ranks: PositiveInt | None = None
    micro_batch_tokens: PositiveInt = 8_192
    precision: Literal["auto", "bfloat16", "float32"] = "auto"
    activation_checkpointing: bool | None = None
    attention: str | None = None
    packed: bool | None = None

    broadcast: bool = False
    weights_dir: ConfigPath | None = None
    save_every: PositiveInt | None = 20
    log: tuple[Literal["tensorboard", "wandb"], ...] = ()

    @field_validator("clip", mode="before")
    @classmethod
    def _one_number_is_both_sides(cls, clip: Any) -> Any:
        return (clip, clip) if isinstance(clip, int | float | str) else clip

    @field_validator("lora", mode="before")
    @classmethod
    def _true_is_the_defaults(cls, lora: Any) -> Any:
        return ({} if lora else None) if isinstance(lora, bool) else lora

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        below, above = self.clip or (0, 0)
        if self.loss != "cispo" and 0.5 <= below < 1 < above:
            raise ValueError(
                f"clip is how far the ratio may go from 1. For a ratio from {below:g} to "
                f"{above:g}, write [{1 - below:g}, {above - 1:g}]"
            )
        if self.mini_batches > self.batch_size:
            raise ValueError("mini_batches exceeds batch_size, and each needs a whole group")
        if self.loss == "gspo" and self.correction is None:
            raise ValueError("gspo needs a correction, or the sampler's gap alone fills its clip")
        return self
