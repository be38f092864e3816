# The model's first answers to these sums run from a few tokens to the limit, so there is a tail.
run: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
production: {strategy: async, over_sample_threshold: 0.5, max_staleness: 2}
tasks:
  - name: sums
    dataset: {path: train.jsonl, system_prompt: Answer briefly.}
    group_size: 4
    sampling: {max_tokens: 48}
eval_tasks:
  - name: held-out
    dataset: {path: held_out.jsonl, system_prompt: Answer briefly.}
    group_size: 2
    sampling: {max_tokens: 48}
