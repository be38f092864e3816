"""A Hugging Face model: its tokenizer and config, its logprobs, and the form of its adapters."""
