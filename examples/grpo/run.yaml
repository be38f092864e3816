# The model's first answers to these sums run from a few tokens to the limit, so there is a tail.
run: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
production: {strategy: async}
tasks:
  - name: sums
    dataset: {path: train.jsonl, system_prompt: Answer briefly.}
    group_size: 6
    sampling: {max_tokens: 24}
eval_tasks:
  - name: held-out
    dataset: {path: held_out.jsonl, system_prompt: Answer briefly.}
    group_size: 2
    sampling: {max_tokens: 24}
