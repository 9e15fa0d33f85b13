# promtool test rules alerts_test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a consumer that vanishes alerts, and one whose pod is replaced does not
    interval: 1m
    input_series:
      - series: settle_held{settle_consumer="orders", instance="a"}
        values: 0x10 stale
      - series: settle_held{settle_consumer="mail", instance="a"}
        values: 0x10 stale
      - series: settle_held{settle_consumer="mail", instance="b"}
        values: _x12 0x30
    alert_rule_test:
      - {eval_time: 14m, alertname: SettleConsumerGone}
      - eval_time: 20m
        alertname: SettleConsumerGone
        exp_alerts:
          - exp_labels: {settle_consumer: orders, severity: critical}
            exp_annotations: {summary: "No worker reports on orders any more."}

  - name: a link that keeps breaking alerts, and a broker restart does not
    interval: 1m
    input_series:
      - series: settle_consumer_state{settle_consumer="orders", settle_state="broker_unreachable"}
        values: 0x5 1 1 1 0 1 1 1 0 1 1 1 0
      - series: settle_consumer_state{settle_consumer="mail", settle_state="broker_unreachable"}
        values: 0x9 1 1 0x10
      - series: settle_consumer_state{settle_consumer="mail", settle_state="running"}
        values: 1x20
    alert_rule_test:
      - {eval_time: 8m, alertname: SettleConsumerUnwell}
      - eval_time: 15m
        alertname: SettleConsumerUnwell
        exp_alerts:
          - exp_labels: {settle_consumer: orders, severity: critical, settle_state: broker_unreachable}
            exp_annotations: {summary: "orders is in state broker_unreachable; /readyz names the cause."}

  - name: a long outage of a dependency is a warning
    interval: 1m
    input_series:
      - series: settle_consumer_state{settle_consumer="orders", settle_state="breaker_open"}
        values: 0x5 1x40
    alert_rule_test:
      - {eval_time: 20m, alertname: SettleConsumerWaiting}
      - {eval_time: 35m, alertname: SettleConsumerUnwell}
      - eval_time: 35m
        alertname: SettleConsumerWaiting
        exp_alerts:
          - exp_labels: {settle_consumer: orders, severity: warning, settle_state: breaker_open}
            exp_annotations: {summary: "orders has been in state breaker_open for 20 minutes."}

  - name: one refusal alerts, and then clears
    interval: 1m
    input_series:
      - series: settle_authorization_errors_total{settle_consumer="orders"}
        values: 0x5 1x30
    alert_rule_test:
      - eval_time: 7m
        alertname: SettleUnauthorized
        exp_alerts:
          - exp_labels: {settle_consumer: orders, severity: warning}
            exp_annotations: {summary: "The broker refuses orders a right that it needs."}
      - {eval_time: 20m, alertname: SettleUnauthorized}

  - name: the first dead letter alerts
    interval: 1m
    input_series:
      - series: settle_outcomes_total{settle_consumer="orders", settle_outcome="dead_letter"}
        values: 0x5 1x30
      - series: settle_outcomes_total{settle_consumer="orders", settle_outcome="success"}
        values: 0+100x35
    alert_rule_test:
      - {eval_time: 5m, alertname: SettleDeadLettering}
      - eval_time: 7m
        alertname: SettleDeadLettering
        exp_alerts:
          - exp_labels: {settle_consumer: orders, severity: warning}
            exp_annotations: {summary: "orders is giving up on messages."}

  - name: old dead letters are counted once, however many workers see them
    interval: 1m
    input_series:
      - series: settle_dlq_depth{settle_consumer="orders", instance="a"}
        values: 7x10
      - series: settle_dlq_depth{settle_consumer="orders", instance="b"}
        values: 7x10
      - series: settle_dlq_oldest_age_seconds{settle_consumer="orders", instance="a"}
        values: 86100+60x10
      - series: settle_dlq_oldest_age_seconds{settle_consumer="orders", instance="b"}
        values: 86100+60x10
    alert_rule_test:
      - {eval_time: 4m, alertname: SettleDeadLettersNeglected}
      - eval_time: 8m
        alertname: SettleDeadLettersNeglected
        exp_alerts:
          - exp_labels: {settle_consumer: orders, severity: warning}
            exp_annotations: {summary: "orders has 7 dead letters, the oldest from over a day ago."}

  - name: many retries alert, and a few do not
    interval: 1m
    input_series:
      - series: settle_outcomes_total{settle_consumer="orders", settle_outcome="retry"}
        values: 0+40x30
      - series: settle_outcomes_total{settle_consumer="orders", settle_outcome="success"}
        values: 0+60x30
      - series: settle_outcomes_total{settle_consumer="mail", settle_outcome="retry"}
        values: 0+10x30
      - series: settle_outcomes_total{settle_consumer="mail", settle_outcome="success"}
        values: 0+90x30
    alert_rule_test:
      - eval_time: 25m
        alertname: SettleRetryingOften
        exp_alerts:
          - exp_labels: {settle_consumer: orders, severity: warning}
            exp_annotations: {summary: "Over a quarter of the runs of orders fail."}

  - name: steady lock losses alert, and one rebalance does not
    interval: 1m
    input_series:
      - series: settle_lock_losses_total{settle_consumer="orders"}
        values: 0+1x40
      - series: settle_lock_losses_total{settle_consumer="mail"}
        values: 0x30 500x10
    alert_rule_test:
      - eval_time: 38m
        alertname: SettleLosingLocks
        exp_alerts:
          - exp_labels: {settle_consumer: orders, severity: warning}
            exp_annotations: {summary: "orders keeps losing messages' locks, so work is repeated."}

  - name: a growing backlog alerts, and one that drains does not
    interval: 1m
    input_series:
      - series: settle_backlog{settle_consumer="orders"}
        values: 2000+100x30
      - series: settle_backlog{settle_consumer="mail"}
        values: 90000-100x30
    alert_rule_test:
      - eval_time: 25m
        alertname: SettleBacklogGrowing
        exp_alerts:
          - exp_labels: {settle_consumer: orders, severity: warning}
            exp_annotations: {summary: "The backlog of orders has grown for 15 minutes."}

  - name: late messages alert, and prompt ones do not
    interval: 1m
    input_series:
      - series: settle_delivery_latency_seconds_bucket{settle_consumer="orders", le="300"}
        values: 0+50x30
      - series: settle_delivery_latency_seconds_bucket{settle_consumer="orders", le="900"}
        values: 0+100x30
      - series: settle_delivery_latency_seconds_bucket{settle_consumer="orders", le="+Inf"}
        values: 0+100x30
      - series: settle_delivery_latency_seconds_bucket{settle_consumer="mail", le="300"}
        values: 0+99x30
      - series: settle_delivery_latency_seconds_bucket{settle_consumer="mail", le="900"}
        values: 0+100x30
      - series: settle_delivery_latency_seconds_bucket{settle_consumer="mail", le="+Inf"}
        values: 0+100x30
    alert_rule_test:
      - eval_time: 25m
        alertname: SettleDeliveryLate
        exp_alerts:
          - exp_labels: {settle_consumer: orders, severity: warning}
            exp_annotations: {summary: "Messages wait over 5 minutes for orders."}
