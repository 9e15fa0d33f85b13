# Prometheus alert rules for Settle workers. docs/observability.md says what to do about each.
groups:
  - name: settle
    rules:
      - alert: SettleConsumerGone
        expr: |
          count by (namespace, job, settle_consumer) (last_over_time(settle_held[6h]))
          unless count by (namespace, job, settle_consumer) (settle_held)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No worker reports on {{ $labels.settle_consumer }} any more.

      # A share of the time, so that a consumer that keeps reconnecting counts too.
      - alert: SettleConsumerUnwell
        expr: |
          max by (namespace, job, settle_consumer, settle_state) (
            avg_over_time(settle_consumer_state{settle_state=~"handler_stuck|broker_unreachable|halted|copy_refused"}[5m])
          ) > 0.5
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.settle_consumer }} is in state {{ $labels.settle_state }}; /readyz names the cause."

      - alert: SettleConsumerWaiting
        expr: |
          max by (namespace, job, settle_consumer, settle_state) (
            avg_over_time(settle_consumer_state{settle_state=~"paused|isolating|throttled|breaker_open|window_full"}[5m])
          ) > 0.5
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.settle_consumer }} has been in state {{ $labels.settle_state }} for 20 minutes."

      - alert: SettleUnauthorized
        expr: sum by (namespace, job, settle_consumer) (increase(settle_authorization_errors_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: The broker refuses {{ $labels.settle_consumer }} a right that it needs.

      # settle_dead_letters_total has no series until the first letter, which increase would miss.
      - alert: SettleDeadLettering
        expr: sum by (namespace, job, settle_consumer) (increase(settle_outcomes_total{settle_outcome="dead_letter"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.settle_consumer }} is giving up on messages."

      - alert: SettleDeadLettersNeglected
        expr: |
          max by (namespace, job, settle_consumer) (settle_dlq_depth > 0 and settle_dlq_oldest_age_seconds > 86400)
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.settle_consumer }} has {{ $value }} dead letters, the oldest from over a day ago."

      - alert: SettleRetryingOften
        expr: |
          sum by (namespace, job, settle_consumer) (rate(settle_outcomes_total{settle_outcome="retry"}[10m]))
          / sum by (namespace, job, settle_consumer) (rate(settle_outcomes_total[10m])) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over a quarter of the runs of {{ $labels.settle_consumer }} fail.

      - alert: SettleLosingLocks
        expr: sum by (namespace, job, settle_consumer) (increase(settle_lock_losses_total[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.settle_consumer }} keeps losing messages' locks, so work is repeated."

      - alert: SettleBacklogGrowing
        expr: max by (namespace, job, settle_consumer) (settle_backlog > 1000 and deriv(settle_backlog[10m]) > 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The backlog of {{ $labels.settle_consumer }} has grown for 15 minutes.

      - alert: SettleDeliveryLate
        expr: |
          histogram_quantile(0.95, sum by (namespace, job, settle_consumer, le) (rate(settle_delivery_latency_seconds_bucket[10m]))) > 300
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Messages wait over 5 minutes for {{ $labels.settle_consumer }}.
