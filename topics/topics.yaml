# Written by scripts/export_topics.py. RUN stands for run.name.
# Where a MessagePack topic's schema says base64, the record holds raw bytes.
RUN.tasks:
  format: JSON
  partitions: 1
  settings:
    cleanup.policy: delete
    retention.ms: '-1'
    retention.bytes: '-1'
    max.message.bytes: '8388608'
  schema: tasks.schema.json
RUN.tasks.ready:
  format: MessagePack
  partitions: 16
  settings:
    cleanup.policy: delete
    retention.ms: '-1'
    retention.bytes: '-1'
    max.message.bytes: '8388608'
  schema: tasks.ready.schema.json
RUN.steps:
  format: MessagePack
  partitions: 16
  settings:
    cleanup.policy: delete
    retention.ms: '-1'
    retention.bytes: '-1'
    max.message.bytes: '8388608'
  schema: steps.schema.json
RUN.weights:
  format: MessagePack
  partitions: 1
  settings:
    cleanup.policy: delete
    retention.ms: '-1'
    retention.bytes: '-1'
    max.message.bytes: '8388608'
  schema: weights.schema.json
RUN.control:
  format: JSON
  partitions: 1
  settings:
    cleanup.policy: delete
    retention.ms: '-1'
    retention.bytes: '-1'
    max.message.bytes: '8388608'
  schema: control.schema.json
RUN.stats:
  format: JSON
  partitions: 1
  settings:
    cleanup.policy: delete
    retention.ms: '-1'
    retention.bytes: '-1'
    max.message.bytes: '8388608'
  schema: stats.schema.json
RUN.dead-letters:
  format: JSON
  partitions: 1
  settings:
    cleanup.policy: delete
    retention.ms: '-1'
    retention.bytes: '-1'
    max.message.bytes: '8388608'
  schema: dead-letters.schema.json
RUN.live:
  format: MessagePack
  partitions: 1
  settings:
    cleanup.policy: delete
    retention.ms: '-1'
    retention.bytes: '-1'
    max.message.bytes: '8388608'
    message.timestamp.type: LogAppendTime
  schema: live.schema.json
RUN.rewards:
  format: JSON
  partitions: 1
  settings:
    cleanup.policy: delete
    retention.ms: '-1'
    retention.bytes: '-1'
    max.message.bytes: '8388608'
    message.timestamp.type: LogAppendTime
  schema: rewards.schema.json
RUN.erasures:
  format: JSON
  partitions: 1
  settings:
    cleanup.policy: delete
    retention.ms: '-1'
    retention.bytes: '-1'
    max.message.bytes: '8388608'
    message.timestamp.type: LogAppendTime
  schema: erasures.schema.json
