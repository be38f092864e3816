# rolloutd train examples/two_roles/run.yaml
run: two-roles
model: HuggingFaceTB/SmolLM2-135M-Instruct
inference: {engine: transformers}
tasks:
  - name: questions
    dataset: {path: topics.csv, prompt_template: "Ask me a short question: do I like {topic}?", system_prompt: Be brief.}
    roles: {asker: policy, answerer: policy}
    agent: game:play
    judge: agent
    group_size: 8
    sampling: {max_tokens: 8}   # For each role
train: {out: runs/two-roles, steps: 10, batch_size: 2, learning_rate: 1e-5, save_every: null}
