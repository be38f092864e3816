# Your own CSV and your own judge.
model: HuggingFaceTB/SmolLM2-135M-Instruct
tasks:
  - name: opposites
    dataset:
      path: opposites.csv
      system_prompt: Answer with one word.
    group_size: 4
    sampling: {max_tokens: 16}
    judge: {name: "rewards:one_right_word", options: {per_extra_word: 0.05}}
