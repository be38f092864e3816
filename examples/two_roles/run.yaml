# rolloutd train examples/two_roles/run.yaml
run: two-roles
model: HuggingFaceTB/SmolLM2-135M-Instruct
inference: {engine: transformers}
tasks:
  - name: questions
    dataset: {path: topics.csv, prompt_key: topic, system_prompt: Ask one short question.}
    roles: {asker: policy, answerer: policy}
    agent: game:play
    judge: agent
    group_size: 8
    sampling: {max_tokens: 8}   # For each role
train: {out: runs/two-roles, steps: 6, batch_size: 2, learning_rate: 2e-5, save_every: null}
