# docs/monitoring.md says what to do about each alert. alerts.test.yml fires and clears each one.
groups:
  - name: stream-rl
    rules:
      - alert: LearnerStalled
        expr: changes(stream_rl_learner_version[5m]) == 0 and stream_rl_open_groups > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: A batch is open, and there has been no new version for at least 10 minutes.

      - alert: LearnerDown
        expr: up{job="learner"} == 0 unless on () stream_rl_run_ended == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The learner does not answer, and the run has not ended.

      - alert: NoSignal
        expr: >-
          sum(increase(stream_rl_groups_total{outcome="trained"}[15m]))
          / sum(increase(stream_rl_groups_total[15m])) < 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Fewer than 5% of the tasks give a gradient.

      - alert: EntropyCollapse
        expr: stream_rl_entropy_nats < 0.1 * max_over_time(stream_rl_entropy_nats[1d])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The policy's entropy is below a tenth of its peak in the last day.

      - alert: ProbeFailed
        # A worker may fail before its first scrape, and then its counter is never seen to rise.
        expr: >-
          increase(stream_rl_weight_failures_total[10m]) > 0
          or (max_over_time(stream_rl_weight_failures_total[10m]) > 0 unless stream_rl_weight_failures_total offset 10m)
        labels: {severity: critical}
        annotations:
          summary: Weights failed their checksum or their probe on {{ $labels.instance }}.

      - alert: WorkerBehind
        expr: stream_rl_worker_version < on () group_left max(stream_rl_learner_version offset 5m)
        labels: {severity: warning}
        annotations:
          summary: The worker {{ $labels.instance }} lacks a version that was published 5 minutes ago.

      - alert: DeadLettersRising
        expr: increase(stream_rl_dead_letters_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Records that cannot be used have arrived in the last 10 minutes.

      - alert: RequestsFailing
        expr: >-
          sum(rate(stream_rl_requests_total{status=~"429|5.."}[5m])) / sum(rate(stream_rl_requests_total[5m])) > 0.05
        labels: {severity: critical}
        annotations:
          summary: Over 5% of the gateways' requests fail or find the queue full.

      - alert: RepliesSlow
        expr: histogram_quantile(0.99, sum by (le) (rate(stream_rl_request_seconds_bucket[5m]))) > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: One reply in a hundred takes over a minute.

      - alert: RepliesNotLogged
        expr: increase(stream_rl_unlogged_replies_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The gateway {{ $labels.instance }} answers calls that neither the broker nor its spool takes.

      - alert: SpoolFilling
        expr: >-
          stream_rl_spool_bytes > 0.5 * stream_rl_spool_limit_bytes
          or (predict_linear(stream_rl_spool_bytes[10m], 3600) > stream_rl_spool_limit_bytes
          and stream_rl_spool_records > 0)
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The spool of the gateway {{ $labels.instance }} is over half full, or will be full within an hour.

      - alert: GatewayBehind
        # The promoted version falls when a person promotes an earlier one.
        expr: stream_rl_served_version < on () group_left max(min_over_time(stream_rl_promoted_version[5m]))
        labels: {severity: warning}
        annotations:
          summary: The gateway {{ $labels.instance }} lacks a version that was promoted 5 minutes ago.

      - alert: NothingPromoted
        expr: >-
          max(stream_rl_promoted_version) == max(stream_rl_promoted_version offset 1d)
          and max(stream_rl_learner_version) - max(stream_rl_learner_version offset 1d) >= 20
        labels: {severity: warning}
        annotations:
          summary: The learner has made 20 versions or more in the last day, and none was promoted.

      - alert: NothingRated
        # An episode counts as rated only once it has ended, which may take longer than an hour.
        expr: >-
          sum(increase(stream_rl_rated_episodes_total[1h])) == 0
          and sum(increase(stream_rl_served_episodes_total[1h])) > 100
          unless sum(delta(stream_rl_pending_feedback{outcome="waiting"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: Over 100 live episodes have begun in the last hour, and none has had feedback.

      - alert: FeedbackWasted
        # It fires for each reason that has over a fifth of what taught nothing.
        expr: >-
          sum by (reason) (increase(stream_rl_feedback_total{outcome!="used"}[1h]))
          > scalar(sum(increase(stream_rl_feedback_total{outcome!="used"}[1h]))) / 5
          and on () sum(increase(stream_rl_feedback_total{outcome!="used"}[1h]))
          > clamp_min(sum(increase(stream_rl_feedback_total{outcome="used"}[1h])), 10)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Most of the last hour's feedback taught nothing. One reason is {{ $labels.reason }}.

      - alert: FeedbackUnmatched
        # Such feedback waits for its target for days before it reaches the counter.
        expr: >-
          sum(delta(stream_rl_pending_feedback{outcome="unmatched"}[1h]))
          > clamp_min(sum(increase(stream_rl_feedback_total{outcome="used"}[1h])), 10)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: More of the last hour's feedback named no logged reply than was used.

      - alert: FeedbackBacklog
        expr: stream_rl_overdue_feedback > 0 and delta(stream_rl_overdue_feedback[15m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Feedback has come faster than the learner takes it for 30 minutes.

      - alert: RolledBack
        expr: increase(stream_rl_rollbacks_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The run has gone back to an earlier version in the last 15 minutes.
