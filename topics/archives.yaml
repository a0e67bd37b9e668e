# Written by scripts/export_topics.py. The first erasure creates these, with their topics' retention.
RUN.live.archive:
  partitions: 1
  settings:
    cleanup.policy: compact,delete
    retention.ms: '-1'
    retention.bytes: '-1'
    max.message.bytes: '8388608'
    max.compaction.lag.ms: '500'
    delete.retention.ms: '3153600000000'
    segment.bytes: '16777216'
RUN.rewards.archive:
  partitions: 1
  settings:
    cleanup.policy: compact,delete
    retention.ms: '-1'
    retention.bytes: '-1'
    max.message.bytes: '8388608'
    max.compaction.lag.ms: '500'
    delete.retention.ms: '3153600000000'
    segment.bytes: '16777216'
RUN.dead-letters.archive:
  partitions: 1
  settings:
    cleanup.policy: compact,delete
    retention.ms: '-1'
    retention.bytes: '-1'
    max.message.bytes: '8388608'
    max.compaction.lag.ms: '500'
    delete.retention.ms: '3153600000000'
    segment.bytes: '16777216'
