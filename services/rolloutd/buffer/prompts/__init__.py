"""From dataset files to prompts: `files` reads rows, `layout` reads one, `source` draws them."""
