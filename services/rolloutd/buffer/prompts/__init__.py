"""From a dataset file to prompts: `jsonl` reads rows, `layout` reads one, `source` draws them."""
