# Each alert is quiet at one time, and fires at another.
rule_files: [../../deploy/chart/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'tiltyard_teardowns_blocked', values: 0x9 1x9}
    alert_rule_test:
      - {alertname: TiltyardTeardownBlocked, eval_time: 5m}
      - alertname: TiltyardTeardownBlocked
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: A teardown was refused and keeps its GPUs.}
  - interval: 1m
    input_series:
      - {series: 'tiltyard_engines_unhealthy', values: 0 1 0x7 1x9}
    alert_rule_test:
      - {alertname: TiltyardEngineUnhealthy, eval_time: 2m}
      - alertname: TiltyardEngineUnhealthy
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: A serving engine does not answer.}
  - interval: 1m
    input_series:
      - {series: 'tiltyard_chat_seconds_count{model="m"}', values: 0+100x40}
      - {series: 'tiltyard_chat_errors_total{model="m",code="503"}', values: 0+1x19 20+20x20}
      - {series: 'tiltyard_chat_errors_total{model="m",code="422"}', values: 0+90x40}
    alert_rule_test:
      - {alertname: TiltyardChatErrors, eval_time: 18m}
      - alertname: TiltyardChatErrors
        eval_time: 35m
        exp_alerts:
          - exp_labels: {model: m, severity: critical}
            exp_annotations: {summary: A model fails more than one turn for each twenty that it answers.}
  - interval: 1m
    input_series:
      - {series: 'tiltyard_leader{pod="deployer"}', values: 1x30}
      - {series: 'tiltyard_leader{pod="reaper"}', values: 1x9 0x20}
    alert_rule_test:
      - {alertname: TiltyardNoLeader, eval_time: 12m}
      - alertname: TiltyardNoLeader
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No deployer or no reaper is acting.}
  - interval: 1m
    input_series:
      - {series: 'tiltyard_stalled_consumers', values: 0x9 1 0x9}
    alert_rule_test:
      - {alertname: TiltyardConsumerStalled, eval_time: 5m}
      - alertname: TiltyardConsumerStalled
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: A service has stopped taking records from the bus.}
  - interval: 1m
    input_series:
      - {series: 'tiltyard_unknown_control_events', values: 0x9 1x9}
    alert_rule_test:
      - {alertname: TiltyardOutdated, eval_time: 5m}
      - alertname: TiltyardOutdated
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: An event is too new to read; nothing is deleted.}
  - interval: 1m
    input_series:
      - {series: 'tiltyard_alerts_total{kind="deploy"}', values: 0x9 1x40}
    alert_rule_test:
      - {alertname: TiltyardPermanentError, eval_time: 40m}
      - alertname: TiltyardPermanentError
        eval_time: 12m
        exp_alerts:
          - exp_labels: {kind: deploy, severity: warning}
            exp_annotations: {summary: Something failed and will not be tried again by itself.}
  - interval: 1m
    input_series:
      - {series: 'tiltyard_retries_total', values: 0 5x19 5+2x30}
    alert_rule_test:
      - {alertname: TiltyardRetrying, eval_time: 12m}
      - alertname: TiltyardRetrying
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Services keep meeting an outage.}
  - interval: 1m
    input_series:
      - {series: 'tiltyard_dead_letters_total{topic="battles"}', values: 0x9 1x40}
    alert_rule_test:
      - {alertname: TiltyardDeadLetters, eval_time: 40m}
      - alertname: TiltyardDeadLetters
        eval_time: 12m
        exp_alerts:
          - exp_labels: {topic: battles, severity: warning}
            exp_annotations: {summary: Records were refused.}
  - interval: 1m
    input_series:
      - {series: 'tiltyard_oldest_waiter_seconds{hardware="l40s",role="serving"}', values: 0+60x90}
    alert_rule_test:
      - {alertname: TiltyardGpuWaitTooLong, eval_time: 59m}
      - alertname: TiltyardGpuWaitTooLong
        eval_time: 62m
        exp_alerts:
          - exp_labels: {hardware: l40s, role: serving, severity: warning}
            exp_annotations: {summary: A deployment has waited over an hour for GPUs.}
  - interval: 1m
    input_series:
      - {series: 'tiltyard_gpu_budget_stuck{hardware="l40s",role="serving"}', values: 0 1x4 0x3 1x20}
      - {series: 'tiltyard_gpu_budget_stuck{hardware="h100",role="serving"}', values: 0x30}
    alert_rule_test:
      - {alertname: TiltyardGpuBudgetStuck, eval_time: 15m}
      - alertname: TiltyardGpuBudgetStuck
        eval_time: 21m
        exp_alerts:
          - exp_labels: {hardware: l40s, role: serving, severity: warning}
            exp_annotations: {summary: A GPU budget cannot free itself; tiltyard doctor says why.}
  - interval: 1m
    input_series:
      - {series: 'tiltyard_retirements_held_back', values: 0x9 4x9}
    alert_rule_test:
      - {alertname: TiltyardRetirementsCapped, eval_time: 5m}
      - alertname: TiltyardRetirementsCapped
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: More models are due to retire than the hourly cap allows.}
  - interval: 1m
    input_series:
      - {series: 'tiltyard_paused', values: 1x400}
    alert_rule_test:
      - {alertname: TiltyardPausedForLong, eval_time: 5h}
      - alertname: TiltyardPausedForLong
        eval_time: 370m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Automatic retirement and teardown are still paused.}
  - interval: 1m
    input_series:
      - {series: 'tiltyard_unmatched_resources{kind="artifact"}', values: 1x60}
    alert_rule_test:
      - {alertname: TiltyardUnmatchedResources, eval_time: 20m}
      - alertname: TiltyardUnmatchedResources
        eval_time: 35m
        exp_alerts:
          - exp_labels: {kind: artifact, severity: warning}
            exp_annotations: {summary: A resource of this installation belongs to no submission.}
  - interval: 1m
    input_series:
      - {series: 'tiltyard_oldest_webhook_seconds', values: 0+60x60}
    alert_rule_test:
      - {alertname: TiltyardWebhooksFailing, eval_time: 20m}
      - alertname: TiltyardWebhooksFailing
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: A receiver has not taken a webhook for half an hour.}
