"""A LoRA adapter as peft stores it, and which of peft's options the engines follow."""

import re
from collections.abc import Mapping
from typing import Any

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"

_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")

# An engine may scale by lora_alpha / r, and ignore most of these options in silence.
_NOT_FOLLOWED = (
    *("use_dora", "use_rslora", "use_qalora", "use_bdlora", "rank_pattern", "alpha_pattern"),
    *("modules_to_save", "trainable_token_indices", "target_parameters", "layer_replication"),
    *("lora_bias", "fan_in_fan_out", "alora_invocation_tokens", "arrow_config", "kasa_config"),
)
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")

# A server joins these modules of a checkpoint into one of its own.
JOINED = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), "fused_qkv_a_proj_with_mqa"),
}

MERGE_IT = "Turn inference.lora off and give update_weights the model, which merges the adapter."


def tensor_names(module: str) -> tuple[str, str]:
    """The names of the two matrices that adapt this module: A, which is applied first, and B."""
    return f"base_model.model.{module}.lora_A.weight", f"base_model.model.{module}.lora_B.weight"


def module_of(tensor_name: str) -> str | None:
    """The module that a tensor adapts. None if the tensor is neither of its matrices."""
    return found[1] if (found := _TENSOR.fullmatch(tensor_name)) else None


def config_fault(config: Mapping[str, Any]) -> str:
    """Why an engine would not compute what peft does with this adapter's config, or nothing."""
    if config.get("peft_type") != "LORA":
        return f"the adapter's peft_type is not LORA. {MERGE_IT}"
    rank, alpha = config.get("r"), config.get("lora_alpha")
    if not (isinstance(rank, int) and rank > 0 and isinstance(alpha, int | float)):
        return "the adapter's config needs a positive r, and a lora_alpha"
    options = [option for option in _NOT_FOLLOWED if config.get(option)]
    if config.get("bias", "none") != "none":
        options.append("bias")
    if str(config.get("init_lora_weights")).lower().startswith(_CHANGE_THE_BASE):
        options.append("init_lora_weights, which changes the base model")
    if options == ["use_rslora"]:
        return "engines ignore use_rslora. Give update_weights the model, which converts it."
    return (
        f"engines cannot follow the adapter's {', '.join(options)}. {MERGE_IT}" if options else ""
    )
