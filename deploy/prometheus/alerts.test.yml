# promtool test rules deploy/prometheus/alerts.test.yml
# Series have one sample a minute. `a+bxn` is n + 1 samples that start at a and rise by b.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: versions stop while a batch is open, then go on
    interval: 1m
    input_series:
      - {series: stream_rl_learner_version, values: 0+1x20 20+0x20 21+1x20}
      - {series: stream_rl_open_groups, values: 4+0x62}
    alert_rule_test:
      - {alertname: LearnerStalled, eval_time: 20m}
      - alertname: LearnerStalled
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "A batch is open, and there has been no new version for at least 10 minutes."}
      - {alertname: LearnerStalled, eval_time: 43m}

  - name: a learner that waits for tasks is not stalled, nor just after they come
    interval: 1m
    input_series:
      - {series: stream_rl_learner_version, values: 3+0x65}
      - {series: stream_rl_open_groups, values: 0+0x60 4+0x4}
      - {series: 'stream_rl_groups_total{outcome="trained"}', values: 12+0x65}
    alert_rule_test:
      - {alertname: LearnerStalled, eval_time: 60m}
      - {alertname: LearnerStalled, eval_time: 64m}
      - {alertname: NoSignal, eval_time: 60m}

  - name: the learner dies, comes back, and exits at the end of the run
    interval: 1m
    input_series:
      - {series: 'up{job="learner"}', values: 1+0x9 0+0x9 1+0x9 0+0x20}
      - {series: 'stream_rl_run_ended{job="monitor"}', values: 0+0x29 1+0x20}
    alert_rule_test:
      - {alertname: LearnerDown, eval_time: 9m}
      - alertname: LearnerDown
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: critical, job: learner}
            exp_annotations: {summary: "The learner does not answer, and the run has not ended."}
      - {alertname: LearnerDown, eval_time: 21m}
      - {alertname: LearnerDown, eval_time: 50m}

  - name: groups stop giving a gradient, then give one again
    interval: 1m
    input_series:
      - {series: 'stream_rl_groups_total{outcome="trained"}', values: 0+2x20 40+0x29 42+2x20}
      - {series: 'stream_rl_groups_total{outcome="no_signal"}', values: 0+2x71}
    alert_rule_test:
      - {alertname: NoSignal, eval_time: 20m}
      - alertname: NoSignal
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Fewer than 5% of the tasks give a gradient.}
      - {alertname: NoSignal, eval_time: 60m}

  - name: entropy halves, collapses and recovers
    interval: 1m
    input_series:
      - {series: stream_rl_entropy_nats, values: 1.2+0x9 0.6+0x19 0.05+0x19 0.5+0x9}
    alert_rule_test:
      - {alertname: EntropyCollapse, eval_time: 29m}
      - alertname: EntropyCollapse
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: The policy's entropy is below a tenth of its peak in the last day.}
      - {alertname: EntropyCollapse, eval_time: 51m}

  - name: one worker fails a load in mid-run, and another fails from its start and exits
    interval: 1m
    input_series:
      - {series: 'stream_rl_weight_failures_total{instance="a"}', values: 0+0x19 1+0x50}
      - {series: 'stream_rl_weight_failures_total{instance="b"}', values: _x40 5 stale}
    alert_rule_test:
      - {alertname: ProbeFailed, eval_time: 19m}
      - alertname: ProbeFailed
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: Weights failed their checksum or their probe on a.}
      - {alertname: ProbeFailed, eval_time: 35m}
      - alertname: ProbeFailed
        eval_time: 43m
        exp_alerts:
          - exp_labels: {severity: critical, instance: b}
            exp_annotations: {summary: Weights failed their checksum or their probe on b.}
      - {alertname: ProbeFailed, eval_time: 55m}

  - name: one worker is always a version late, and another sticks and catches up
    interval: 1m
    input_series:
      - {series: 'stream_rl_learner_version{instance="learner"}', values: 1+1x40}
      - {series: 'stream_rl_worker_version{instance="a"}', values: 0+1x40}
      - {series: 'stream_rl_worker_version{instance="b"}', values: 1+1x9 10+0x14 26+1x15}
    alert_rule_test:
      - {alertname: WorkerBehind, eval_time: 12m}
      - alertname: WorkerBehind
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: b}
            exp_annotations: {summary: The worker b lacks a version that was published 5 minutes ago.}
      - {alertname: WorkerBehind, eval_time: 26m}

  - name: old dead letters are quiet, and new ones are not
    interval: 1m
    input_series:
      - {series: stream_rl_dead_letters_total, values: 7+0x19 8+3x4 20+0x20}
    alert_rule_test:
      - {alertname: DeadLettersRising, eval_time: 19m}
      - alertname: DeadLettersRising
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Records that cannot be used have arrived in the last 10 minutes.}
      - {alertname: DeadLettersRising, eval_time: 40m}

  - name: bad requests are the clients' own fault, and a full queue is not
    interval: 1m
    input_series:
      - {series: 'stream_rl_requests_total{status="200"}', values: 0+100x40}
      - {series: 'stream_rl_requests_total{status="400"}', values: 0+100x40}
      - {series: 'stream_rl_requests_total{status="429"}', values: 0+0x9 50+50x9 500+0x20}
    alert_rule_test:
      - {alertname: RequestsFailing, eval_time: 9m}
      - alertname: RequestsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "Over 5% of the gateways' requests fail or find the queue full."}
      - {alertname: RequestsFailing, eval_time: 30m}

  - name: replies are slow for a while
    interval: 1m
    input_series:
      - {series: 'stream_rl_request_seconds_bucket{le="60"}', values: 0+100x9 900+0x14 1000+100x20}
      - {series: 'stream_rl_request_seconds_bucket{le="150"}', values: 0+100x45}
      - {series: 'stream_rl_request_seconds_bucket{le="+Inf"}', values: 0+100x45}
    alert_rule_test:
      - {alertname: RepliesSlow, eval_time: 9m}
      - alertname: RepliesSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "One reply in a hundred takes over a minute."}
      - {alertname: RepliesSlow, eval_time: 40m}

  - name: a spool is full for two minutes
    interval: 1m
    input_series:
      - {series: 'stream_rl_unlogged_replies_total{instance="a"}', values: 0+0x9 40 80+0x20}
    alert_rule_test:
      - {alertname: RepliesNotLogged, eval_time: 9m}
      - alertname: RepliesNotLogged
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "The gateway a answers calls that neither the broker nor its spool takes."}
      - {alertname: RepliesNotLogged, eval_time: 20m}

  - name: a gateway misses a promotion, and catches up
    interval: 1m
    input_series:
      - {series: 'stream_rl_promoted_version', values: 0+0x9 10+0x30}
      - {series: 'stream_rl_served_version{instance="a"}', values: 0+0x19 10+0x20}
    alert_rule_test:
      - {alertname: GatewayBehind, eval_time: 12m}
      - alertname: GatewayBehind
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "The gateway a lacks a version that was promoted 5 minutes ago."}
      - {alertname: GatewayBehind, eval_time: 21m}

  - name: a person promotes an earlier version, and the gateway follows
    interval: 1m
    input_series:
      - {series: 'stream_rl_promoted_version', values: 10+0x9 4+0x30}
      - {series: 'stream_rl_served_version{instance="a"}', values: 10+0x10 4+0x29}
    alert_rule_test:
      - {alertname: GatewayBehind, eval_time: 12m}

  - name: no version is promoted for a day, and then one is
    interval: 4m
    input_series:
      - {series: 'stream_rl_learner_version', values: 0+1x400}
      - {series: 'stream_rl_promoted_version', values: 0+0x374 370+0x25}
    alert_rule_test:
      - {alertname: NothingPromoted, eval_time: 23h}
      - alertname: NothingPromoted
        eval_time: 24h30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "The learner has made 20 versions or more in the last day, and none was promoted."}
      - {alertname: NothingPromoted, eval_time: 25h10m}

  - name: rewards stop coming, and come again
    interval: 1m
    input_series:
      - {series: 'stream_rl_served_episodes_total', values: 0+10x120}
      - {series: 'stream_rl_rated_episodes_total', values: 0+1x19 19+0x79 20+1x20}
    alert_rule_test:
      - {alertname: NothingRated, eval_time: 60m}
      - alertname: NothingRated
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Over 100 live episodes have begun in the last hour, and none has had feedback."}
      - {alertname: NothingRated, eval_time: 105m}

  - name: one rollback
    interval: 1m
    input_series:
      - {series: 'stream_rl_rollbacks_total', values: 2+0x19 3+0x30}
    alert_rule_test:
      - {alertname: RolledBack, eval_time: 19m}
      - alertname: RolledBack
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "The run has gone back to an earlier version in the last 15 minutes."}
      - {alertname: RolledBack, eval_time: 45m}

  - name: feedback that waits for a long window is not missing
    interval: 1m
    input_series:
      - {series: 'stream_rl_served_episodes_total', values: 0+10x120}
      - {series: 'stream_rl_rated_episodes_total', values: 0+0x120}
      - {series: 'stream_rl_pending_feedback{outcome="waiting"}', values: 0+1x120}
    alert_rule_test:
      - {alertname: NothingRated, eval_time: 90m}

  - name: one spool fills fast and drains, one stays over half full, and one fills slowly
    interval: 1m
    input_series:
      - {series: 'stream_rl_spool_bytes{instance="a"}', values: 0+0x9 20+20x14 0+0x20}
      - {series: 'stream_rl_spool_bytes{instance="b"}', values: 600+0x24 0+0x20}
      - {series: 'stream_rl_spool_bytes{instance="c"}', values: 0+1x45}
      - {series: 'stream_rl_spool_records{instance="a"}', values: 0+0x9 2+2x14 0+0x20}
      - {series: 'stream_rl_spool_records{instance="b"}', values: 60+0x24 0+0x20}
      - {series: 'stream_rl_spool_records{instance="c"}', values: 0+1x45}
      - {series: 'stream_rl_spool_limit_bytes{instance="a"}', values: 1000+0x45}
      - {series: 'stream_rl_spool_limit_bytes{instance="b"}', values: 1000+0x45}
      - {series: 'stream_rl_spool_limit_bytes{instance="c"}', values: 1000+0x45}
    alert_rule_test:
      - {alertname: SpoolFilling, eval_time: 1m}
      - alertname: SpoolFilling
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "The spool of the gateway a is over half full, or will be full within an hour."}
          - exp_labels: {severity: warning, instance: b}
            exp_annotations: {summary: "The spool of the gateway b is over half full, or will be full within an hour."}
      - {alertname: SpoolFilling, eval_time: 25m}

  - name: most feedback is too old for an hour, and a little is replaced throughout
    interval: 1m
    input_series:
      - {series: 'stream_rl_feedback_total{outcome="used",reason="trained"}', values: 0+4x180}
      - {series: 'stream_rl_feedback_total{outcome="replaced",reason="replaced"}', values: 0+1x180}
      - {series: 'stream_rl_feedback_total{outcome="expired",reason="too_old"}', values: 0+0x59 10+10x59 600+0x60}
    alert_rule_test:
      - {alertname: FeedbackWasted, eval_time: 70m}
      - alertname: FeedbackWasted
        eval_time: 110m
        exp_alerts:
          - exp_labels: {severity: warning, reason: too_old}
            exp_annotations: {summary: "Most of the last hour's feedback taught nothing. One reason is too_old."}
      - {alertname: FeedbackWasted, eval_time: 170m}

  - name: a few pieces of feedback that teach nothing are no cause for alarm
    interval: 1m
    input_series:
      - {series: 'stream_rl_feedback_total{outcome="used",reason="trained"}', values: 0+0x60}
      - {series: 'stream_rl_feedback_total{outcome="no_signal",reason="no_signal"}', values: 0+0x9 3+0x50}
      - {series: 'stream_rl_pending_feedback{outcome="unmatched"}', values: 0+0x9 3+0x50}
    alert_rule_test:
      - {alertname: FeedbackWasted, eval_time: 50m}
      - {alertname: FeedbackUnmatched, eval_time: 50m}

  - name: a producer sends the wrong ids for an hour
    interval: 1m
    input_series:
      - {series: 'stream_rl_feedback_total{outcome="used",reason="trained"}', values: 0+5x59 295+0x59 300+5x60}
      - {series: 'stream_rl_pending_feedback{outcome="unmatched"}', values: 0+0x59 5+5x59 300+0x60}
    alert_rule_test:
      - {alertname: FeedbackUnmatched, eval_time: 70m}
      - alertname: FeedbackUnmatched
        eval_time: 115m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "More of the last hour's feedback named no logged reply than was used."}
      - {alertname: FeedbackUnmatched, eval_time: 160m}

  - name: a burst of feedback drains, and later a backlog grows for an hour
    interval: 1m
    input_series:
      - {series: stream_rl_overdue_feedback, values: 0+0x9 5000-100x49 0+0x19 100+100x59 5900-100x30}
    alert_rule_test:
      - {alertname: FeedbackBacklog, eval_time: 45m}
      - alertname: FeedbackBacklog
        eval_time: 120m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Feedback has come faster than the learner takes it for 30 minutes."}
      - {alertname: FeedbackBacklog, eval_time: 155m}
