"""The chat templates in TRL's wheel, each with a byte-level tokenizer that has its markers."""

import re
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rolloutd.model.files import ModelFiles

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))

BAR, LOW = "\uff5c", "\u2581"
# The tokens on which each family's generation stops. The first is its `eos_token`.
ENDS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": [f"<{BAR}end{LOW}of{LOW}sentence{BAR}>"],
    "(diffusion_gemma|gemma4)": ["<eos>", "<turn|>", "<|tool_response>"],
    "gemma": ["<eos>", "<end_of_turn>"],
    "glm": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "(idefics|smolvlm)": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama": ["<|eot_id|>", "<|eom_id|>"],
    "(llava|mistral)": ["</s>"],
    "muse": ["<|eot|>"],
    "(phi3|phi4_mini)": ["<|endoftext|>", "<|end|>"],
    "": ["<|endoftext|>", "<|im_end|>"],
}
SPECIAL = rf'<\|[\w"]+\|?>|<\w+\|>|<{BAR}[^{BAR}]+{BAR}>|\[/?(?:INST|THINK|ARGS|TOOL_[A-Z]+)\]'
PLAIN = rf"</?(?:think|tool_call|arg_key|function_calls)>|{BAR}DSML{BAR}"


def model_with(name, template=None):
    template = template or (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    ends = next(tokens for family, tokens in ENDS.items() if re.match(family, name))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(alphabet)}, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(sorted({*ends, *re.findall(SPECIAL, template)}))
    if name.startswith("lfm2"):  # Its first templates write no calls, but its vocabulary has these.
        core.add_special_tokens(["<|tool_call_start|>", "<|tool_call_end|>"])
    core.add_tokens(sorted(set(re.findall(PLAIN, template))))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token=ends[0], chat_template=template
    )
    eos_ids = frozenset(tokenizer.convert_tokens_to_ids(ends))
    return ModelFiles(tokenizer, len(tokenizer), None, eos_ids, None)


def encode(model, text):
    return model.tokenizer.encode(text, add_special_tokens=False)
