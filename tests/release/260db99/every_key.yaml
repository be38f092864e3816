# Every key of the release, and every built-in agent, judge and filter with all of its options.
run: every-key
model: ./model
state_dir: state
redis_url: redis://127.0.0.1:6379
token: writes
read_token: reads
tls: {cert: cert, key: key, ca: ca, server_name: buffer}
log_format: json
buffer:
  host: 127.0.0.1
  grpc_port: 50052
  http_port: 8002
  allow_anonymous: true
  allowed_hosts: [buffer.example]
checkpoints: {dir: checkpoints, keep: 2}
export: {dir: batches, format: jsonl}
inference:
  engine: sglang
  buffer_address: 127.0.0.1:50052
  host: 127.0.0.1
  http_port: 8003
  urls: ["http://127.0.0.1:30000"]
  api_key: user
  admin_api_key: admin
  tensor_parallel_size: 2
  sglang_command: [python3, -m, sglang.launch_server]
  sglang_args: [--mem-fraction-static, 0.8]
  memory_saver: true
  start_released: true
  max_concurrency: 64
  startup_timeout_s: 60
  request_timeout_s: 60
  abort_timeout_s: 5
  judge_processes: 1
  judge_timeout_s: 20
production:
  strategy: continuous
  sync_weights_interval: 2
  retain_batches: 2
  history_steps: 10
  weights_wait_s: 10
  <<: &per-task
    over_sample_threshold: 0.5
    enable_partial_rollout: true
    max_staleness: 3
    max_token_staleness: 2
    tail_batch_trigger_size: 4
    max_attempts: 2
    max_buffered_batches: 3
    max_rejected_streak: 100
    replay_policy: fifo
    stall_timeout_s: 100
    lease_s: 5
tasks:
  - name: everything
    dataset:
      path: [rows.jsonl]
      shuffle: false
      seed: 2
      epochs: 1
      prompt_key: ask
      label_key: want
      system_prompt: Answer briefly.
      tools: []
      apply_chat_template: true
      chat_template_kwargs: {enable_thinking: false}
      max_prompt_tokens: 1000
      overlong: refuse
    group_size: 4
    weight: 2
    sampling:
      max_tokens: 32
      min_tokens: 1
      temperature: 0.7
      top_p: 0.9
      top_k: 20
      frequency_penalty: 0.1
      presence_penalty: 0.1
      stop: [END]
      stop_token_ids: [2]
      seeded: false
    agent: {name: single_turn, options: {max_turns: 2, tool_timeout_s: 5, max_reply_tokens: 99}}
    judge:
      name: weighted
      options:
        parts:
          math: {judge: {name: math, options: {strict: true}}, weight: 2}
          exact: {judge: {name: exact, options: {ignore_case: true}}}
          regex: {judge: {name: regex, options: {pattern: "(.+)", ignore_case: true}}}
          own: {judge: {name: "own:judge", scope: group}}
        length_penalty: {weight: 0.5, from_tokens: 8, to_tokens: 32}
    filter: {name: mixed_rewards, options: {}}
    return_routed_experts: true
    production: *per-task
  - name: tools
    dataset: &rows {path: rows.jsonl, prompt_key: ask, label_key: want}
    agent: {name: tool, options: {tools: [calculator], max_calls_per_turn: 2}}
    judge:
      name: by_source
      options:
        sources:
          other: {name: http, options: {url: "http://127.0.0.1:9000", headers: {X-Team: rl}}}
        default: math
    filter: none
eval_tasks:
  - name: environment
    dataset: *rows
    agent: {name: multi_turn, options: {environment: "own:environment"}}
    judge: none
