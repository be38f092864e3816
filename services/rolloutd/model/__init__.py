"""A Hugging Face model: its tokenizer and config in `files`, and its logprobs in `scores`."""
