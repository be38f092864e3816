groups:
  - name: rolloutd
    rules:
      - alert: NoBufferLeads
        expr: (max(rolloutd_leader) or vector(0)) == 0
        for: 2m
        annotations: {summary: "No buffer schedules the run. GET /readyz says why."}
      - alert: TrainerWaitsAndNothingMoves
        expr: max(rolloutd_waiting_seconds) > 300 and sum(increase(rolloutd_produced_tokens_total[5m])) == 0
        annotations: {summary: "GET /v1/status says what the batch waits for."}
      - alert: WorkerFailed
        expr: rolloutd_workers{state="failed"} > 0
        for: 5m
        annotations: {summary: "GET /v1/workers has its error."}
      - alert: TaskSuspended
        expr: rolloutd_suspended == 1
        annotations: {summary: "Too many groups of {{ $labels.task }} in a row failed or were filtered."}
      - alert: PromptsFailing
        expr: delta(rolloutd_undelivered_prompts{cause="failed"}[30m]) > 10
        annotations: {summary: "Prompts of {{ $labels.task }} fail. GET /v1/status has the last error."}
      - alert: RedisFull
        expr: rolloutd_redis_full == 1
        for: 1m
        annotations: {summary: "Production holds back until Redis has room."}
      - alert: HistoryFailing
        expr: rolloutd_history_failing == 1 or increase(rolloutd_history_lost_rollouts_total[30m]) > 0
        for: 1m
        annotations: {summary: "The history misses rollouts. GET /v1/status and the log say why."}
      - alert: MostTokensDiscarded
        expr: rate(rolloutd_discarded_tokens_total[30m]) > 0.8 * rate(rolloutd_produced_tokens_total[30m])
        for: 30m
        annotations: {summary: "Over 80% of the tokens of {{ $labels.task }} expire or are filtered."}
