"""SGLang's adapters: the modules that they can adapt, and the flags that make room.

SGLang accepts some adapters with tensors that it has no place for. It then skips them, or dies at
the first request.
"""

from collections.abc import Collection, Mapping
from importlib import metadata
from typing import Any

from rolloutd.model.adapters import JOINED, MERGE_IT

ALL = "all"

ADAPTABLE = frozenset(JOINED.values()) | {
    *("o_proj", "down_proj", "q_b_proj", "kv_b_proj", "in_proj", "in_proj_qkvz", "out_proj"),
    *("qkvr", "wo_ud", "fc1_latent_proj", "fc2_latent_proj", "wq_b", "wk", "weights_proj"),
}
# When it joins modules, it fills in only some of the missing ones.
_NEEDS = {
    "q_proj": "v_proj",
    "k_proj": "q_proj",
    "v_proj": "q_proj",
    "up_proj": "gate_proj",
    "kv_a_proj_with_mqa": "q_a_proj",
}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
# For the base model, the old adapter and the new one. Each of SGLang's eight takes GPU memory.
_SLOTS = "3"


def launch_flags(model_config: Mapping[str, Any], *, is_installed_here: bool) -> list[str]:
    """SGLang 1.0 renames the flag for slots. Every version takes the old name."""
    is_renamed = is_installed_here and not metadata.version("sglang").startswith("0.")
    return [
        *("--enable-lora", "--max-lora-rank", "64"),
        *("--lora-target-modules", *_targets(model_config)),
        *("--max-device-loras" if is_renamed else "--max-loras-per-batch", _SLOTS),
    ]


def _targets(config: Mapping[str, Any]) -> list[str]:
    """Naming any MLP module makes SGLang allocate for every expert: 20 GB for Qwen3-30B-A3B."""
    if not any(config.get(key) for key in _EXPERT_COUNTS):
        return [ALL]
    if not config.get("kv_lora_rank"):
        return ["qkv_proj", "o_proj"]
    queries = ["q_a_proj", "kv_a_proj_with_mqa", "q_b_proj"] if config.get("q_lora_rank") else []
    return [*queries, "kv_b_proj", "o_proj"]


def adapter_fault(
    adapted: Collection[str], others: Collection[str], targets: Collection[str]
) -> str:
    """See `Engine.adapter_fault`. `targets` are the server's `--lora-target-modules`."""
    names = {module.rpartition(".")[2] for module in adapted}
    if unknown := sorted(name for name in names if JOINED.get(name, name) not in ADAPTABLE):
        return (
            f"SGLang cannot adapt {', '.join(unknown)}. Leave these out of target_modules, or "
            f"else: {MERGE_IT}"
        )
    room = ADAPTABLE if ALL in targets else {JOINED.get(name, name) for name in targets}
    if crowded_out := sorted(name for name in names if JOINED.get(name, name) not in room):
        return (
            f"the server has no room to adapt {', '.join(crowded_out)}. Leave these out of "
            f"target_modules, or add them to its --lora-target-modules {' '.join(sorted(targets))}."
        )
    for module in sorted(adapted):
        parent, _, own = module.rpartition(".")
        if own in _NEEDS and f"{parent}.{_NEEDS[own]}" in others:
            return f"SGLang cannot adapt {own} without {_NEEDS[own]}; add that to target_modules"
    return ""
