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
    """What gets a weight."""
    outside: Literal["truncate", "mask"] = "truncate"
    """What happens to a weight beyond `bounds`."""
    bounds: tuple[Annotated[float, Field(ge=0, le=1)], Annotated[float, Field(ge=1)]] = (0, 2)
    """The least and the greatest weight."""


class Lora(Section):
    rank: PositiveInt = 16
    """The adapter's rank."""
    alpha: PositiveInt = 32
    """Its scale is `alpha / rank`."""
    modules: tuple[str, ...] = ()
    """The layers to adapt. Empty means all linear layers but the head."""


class Train(Section):
    out: ConfigPath
    """The folder for all results."""
    steps: PositiveInt
    """The number of batches."""
    batch_size: PositiveInt
    """The groups in each."""
    mini_batches: PositiveInt = 1
    """Optimizer steps for each batch."""

    loss: Literal["grpo", "dapo", "gspo", "cispo"] = "dapo"
    """The policy loss."""
    clip: tuple[NonNegativeFloat, NonNegativeFloat] | None = None
    """[How far the ratio may go](training.md#losses) below and above 1. Unset means the loss's
    own."""
    advantages: Literal["grpo", "dr_grpo", "rloo", "opo", "reverse_kl"] = "grpo"
    """How advantages are computed. `reverse_kl` is for [distillation](distillation.md)."""
    correction: Correction | None = Correction()
    """Importance weights. `null` turns them off."""
    kl_weight: NonNegativeFloat = 0
    """The factor on the KL to `model`."""

    learning_rate: PositiveFloat = 1e-6
    """AdamW's rate after the warm-up."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """After the warm-up, the rate may fall towards 0 at `steps`."""
    warmup_steps: NonNegativeInt = 0
    """The warm-up's length."""
    betas: tuple[_Beta, _Beta] = (0.9, 0.999)
    """AdamW's two decay rates."""
    weight_decay: NonNegativeFloat = 0
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat = 1
    """Gradients are clipped to it."""
    lora: Lora | None = None
    """Trains an adapter. Workers get it merged, unless `inference.lora` is set."""

    ranks: PositiveInt | None = None
    """Processes on this machine, one for each GPU. If unset, [the strategy
    decides](train.md#gpus-and-nodes), or it is 1 with no GPU."""
    micro_batch_tokens: PositiveInt = 8_192
    """Tokens in a rank's forward pass. A longer sequence raises it for its batch."""
    precision: Literal["auto", "bfloat16", "float32"] = "auto"
    """The precision of the passes; weights stay in float32. `auto` is `bfloat16` on GPUs.
    Keep it that of the engines: rounding hides most of a small step from only one of the two."""
    activation_checkpointing: bool | None = None
    """Recomputes layers to save memory. If unset, it is on with GPUs."""
    attention: str | None = None
    """transformers' `attn_implementation`, such as `flash_attention_2`."""
    packed: bool | None = None
    """Packs sequences into one row, if a trial shows that the model keeps them apart, but never for
    a model with images. If unset, it is on under flash or flex attention."""
    share_prefixes: bool = True
    """Computes [a shared prompt once](train.md#a-step) in a micro-batch."""

    broadcast: bool = False
    """Sends weights [by broadcast](weights.md#broadcasts)."""
    weights_dir: ConfigPath | None = None
    """With no broadcast, weights go through `weights_dir/RUN`. Unset means `out/weights`."""
    save_every: PositiveInt | None = 20
    """Steps between checkpoints. The last is saved too. `null` saves none, so the run cannot
    resume."""
    log: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Where figures are also logged. W&B takes its project and key from its own variables."""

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
