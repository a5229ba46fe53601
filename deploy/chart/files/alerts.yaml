# docs/operate.md has an entry for each. They assume one installation in a namespace.
groups:
  - name: tiltyard
    rules:
      - alert: TiltyardTeardownBlocked
        expr: max by (namespace) (tiltyard_teardowns_blocked) > 0
        labels: {severity: critical}
        annotations: {summary: A teardown was refused and keeps its GPUs.}
      - alert: TiltyardEngineUnhealthy
        expr: max by (namespace) (tiltyard_engines_unhealthy) > 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: A serving engine does not answer.}
      - alert: TiltyardChatErrors
        expr: >-
          sum by (namespace, model) (rate(tiltyard_chat_errors_total{code=~"429|5.."}[5m]))
          > 0.05 * sum by (namespace, model) (rate(tiltyard_chat_seconds_count[5m]))
        for: 5m
        labels: {severity: critical}
        annotations: {summary: A model fails more than one turn for each twenty that it answers.}
      - alert: TiltyardNoLeader
        # The deployer and the reaper each have one.
        expr: sum by (namespace) (tiltyard_leader) < 2 or absent(tiltyard_leader)
        for: 5m
        labels: {severity: critical}
        annotations: {summary: No deployer or no reaper is acting.}
      - alert: TiltyardConsumerStalled
        # A restart clears the gauge, and may not clear its cause.
        expr: max by (namespace) (max_over_time(tiltyard_stalled_consumers[15m])) > 0
        labels: {severity: critical}
        annotations: {summary: A service has stopped taking records from the bus.}
      - alert: TiltyardOutdated
        expr: max by (namespace) (tiltyard_unknown_control_events) > 0
        labels: {severity: critical}
        annotations: {summary: An event is too new to read; nothing is deleted.}
      - alert: TiltyardPermanentError
        expr: sum by (namespace, kind) (increase(tiltyard_alerts_total[15m])) > 0
        labels: {severity: warning}
        annotations: {summary: Something failed and will not be tried again by itself.}
      - alert: TiltyardRetrying
        expr: sum by (namespace) (increase(tiltyard_retries_total[5m])) > 3
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Services keep meeting an outage.}
      - alert: TiltyardDeadLetters
        expr: sum by (namespace, topic) (increase(tiltyard_dead_letters_total[15m])) > 0
        labels: {severity: warning}
        annotations: {summary: Records were refused.}
      - alert: TiltyardGpuWaitTooLong
        expr: max by (namespace, hardware, role) (tiltyard_oldest_waiter_seconds) > 3600
        labels: {severity: warning}
        annotations: {summary: A deployment has waited over an hour for GPUs.}
      - alert: TiltyardGpuBudgetStuck
        expr: max by (namespace, hardware, role) (tiltyard_gpu_budget_stuck) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: A GPU budget cannot free itself; tiltyard doctor says why.}
      - alert: TiltyardRetirementsCapped
        expr: max by (namespace) (tiltyard_retirements_held_back) > 0
        labels: {severity: warning}
        annotations: {summary: More models are due to retire than the hourly cap allows.}
      - alert: TiltyardPausedForLong
        expr: max by (namespace) (tiltyard_paused) > 0
        for: 6h
        labels: {severity: warning}
        annotations: {summary: Automatic retirement and teardown are still paused.}
      - alert: TiltyardUnmatchedResources
        expr: max by (namespace, kind) (tiltyard_unmatched_resources) > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: A resource of this installation belongs to no submission.}
      - alert: TiltyardWebhooksFailing
        expr: max by (namespace) (tiltyard_oldest_webhook_seconds) > 1800
        labels: {severity: warning}
        annotations: {summary: A receiver has not taken a webhook for half an hour.}
