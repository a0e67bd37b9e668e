# `docker compose up --build` runs the quickstart on CPU. docs/deployment.md lists the variables.
name: stream-rl

x-stream-rl: &stream-rl
  build: {context: ., dockerfile: deploy/Dockerfile, args: {TORCH: "${STREAM_RL_TORCH:-}"}}
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  working_dir: /config
  volumes:
    - ${STREAM_RL_CONFIG_DIR:-./examples}:/config:ro
    - data:/data
  environment: &environment
    HF_HOME: /data/cache/huggingface
    STREAM_RL_HOME: /data/cache/stream-rl
    HF_TOKEN:
    HF_ENDPOINT:
    STREAM_RL_KAFKA_PASSWORD:
    AWS_ACCESS_KEY_ID:
    AWS_SECRET_ACCESS_KEY:
    AWS_SESSION_TOKEN:
    AWS_DEFAULT_REGION:
    AWS_ENDPOINT_URL:
    AWS_ENDPOINT_URL_S3:
    AWS_REQUEST_CHECKSUM_CALCULATION:
    AWS_RESPONSE_CHECKSUM_VALIDATION:
    WANDB_API_KEY:
    WANDB_BASE_URL:
    WANDB_ENTITY:
    WANDB_MODE:
    WANDB_PROJECT:
    OPENAI_API_KEY: # for a judge
    OPENAI_BASE_URL: # or the key and the conversations would go to OpenAI, whoever they are for
    STREAM_RL_UNCONFINED_CODE: # for a host without Landlock
    OMP_NUM_THREADS:
    OMP_WAIT_POLICY: PASSIVE # the containers share cores, so an idle thread must not spin

x-service: &service
  <<: *stream-rl
  restart: on-failure # the learner and the workers exit with 0 when the run is over
  stop_grace_period: 30s
  depends_on:
    topics: {condition: service_completed_successfully}
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9400/health', timeout=8)"]
    interval: 15s
    timeout: 10s
    start_period: 15m # the first start downloads the model

services:
  kafka:
    image: apache/kafka:4.3.1
    restart: unless-stopped
    ports: ["127.0.0.1:9094:9094"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      CLUSTER_ID: c3RyZWFtLXJsLWthZmthMQ
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INTERNAL://0.0.0.0:9092,CONTROLLER://127.0.0.1:9093,HOST://0.0.0.0:9094
      KAFKA_ADVERTISED_LISTENERS: INTERNAL://kafka:9092,HOST://127.0.0.1:9094
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT,HOST:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_OFFSETS_TOPIC_NUM_PARTITIONS: 1
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_NUM_PARTITIONS: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_MIN_ISR: 1
    healthcheck: # Kafka's own tools would start a JVM each time
      test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/9092"]
      interval: 5s
      start_period: 2m

  topics:
    <<: *stream-rl
    command: >-
      topics ${STREAM_RL_CONFIG:-calculator.yaml}
      broker=kafka:9092 run.dir=/data/run kafka.connect_timeout=60 ${STREAM_RL_OVERRIDES:-}
    depends_on:
      kafka: {condition: service_healthy}

  producer:
    <<: *stream-rl
    command: >-
      publish ${STREAM_RL_CONFIG:-calculator.yaml} ${STREAM_RL_TASKS:-arithmetic}
      broker=kafka:9092 run.dir=/data/run ${STREAM_RL_OVERRIDES:-}
    depends_on:
      topics: {condition: service_completed_successfully}

  learner:
    <<: *service
    command: >-
      learner ${STREAM_RL_CONFIG:-calculator.yaml} --json-logs data.train=null
      broker=kafka:9092 run.dir=/data/run telemetry.host=0.0.0.0 telemetry.port=9400 ${STREAM_RL_OVERRIDES:-}

  worker:
    <<: *service
    command: >-
      worker ${STREAM_RL_CONFIG:-calculator.yaml} --json-logs
      broker=kafka:9092 run.dir=/data/run telemetry.host=0.0.0.0 telemetry.port=9400 ${STREAM_RL_OVERRIDES:-}

  gateway:
    <<: *service
    profiles: [serve]
    cpu_shares: 3072 # serving comes first: three times the others' weight, where they want the same cores
    restart: unless-stopped
    ports: ["127.0.0.1:8000:8000"]
    command: >-
      serve ${STREAM_RL_CONFIG:-calculator.yaml} --json-logs serve.host=0.0.0.0 serve.port=8000 serve.spool=/data/spool
      broker=kafka:9092 run.dir=/data/run telemetry.host=0.0.0.0 telemetry.port=9400 ${STREAM_RL_OVERRIDES:-}
    volumes:
      - ${STREAM_RL_CONFIG_DIR:-./examples}:/config:ro
      - data:/data
      - spool:/data/spool # all gateways share it, so any can drain what one that is gone has left
    environment:
      <<: *environment
      STREAM_RL_API_KEY:
      STREAM_RL_REWARD_KEY:
      STREAM_RL_UPSTREAM_KEY:

  monitor:
    <<: *service
    restart: unless-stopped
    command: >-
      monitor ${STREAM_RL_CONFIG:-calculator.yaml} --json-logs
      broker=kafka:9092 run.dir=/data/run telemetry.host=0.0.0.0 telemetry.port=9400 ${STREAM_RL_OVERRIDES:-}

  prometheus:
    image: prom/prometheus:v3.15.1
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./deploy/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 15s

  grafana:
    image: grafana/grafana:13.2.4
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    environment: # There is no account, and so no password. Whoever reaches the port may look, and nothing more.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PREINSTALL_AUTO_UPDATE: "false" # or it replaces its Prometheus plugin at start, and offline loses it
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/learning.json
    depends_on: [prometheus]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 15s
      start_period: 1m

volumes:
  kafka:
  data:
  spool:
  prometheus:
  grafana:
