run: demo
model: HuggingFaceTB/SmolLM2-135M-Instruct
inference:
  engine: transformers
tasks:
  - name: sums
    dataset:
      path: sums.jsonl
      system_prompt: Answer briefly.
    group_size: 8
    sampling:
      max_tokens: 12
    judge: math
