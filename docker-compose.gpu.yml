# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --build
# The learner gets GPU 0, and a worker's vLLM server GPU 1. `--profile second-worker` adds a pair on GPU 2.

# vLLM's control routes load weights and ask for no key. So a server publishes no port, and shares its network with
# its one worker alone.
x-vllm: &vllm
  image: vllm/vllm-openai:v0.32.0
  restart: unless-stopped
  shm_size: 8gb
  command: >-
    ${STREAM_RL_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct} --host 0.0.0.0 --port 8000 --dtype bfloat16
    --logprobs-mode processed_logprobs --scheduling-policy priority --gpu-memory-utilization 0.9
    --structured-outputs-config.backend guidance
    ${STREAM_RL_VLLM_ARGS:-}
  environment:
    VLLM_SERVER_DEV_MODE: 1
    VLLM_ALLOW_RUNTIME_LORA_UPDATING: 1
    VLLM_NO_USAGE_STATS: 1
    HF_TOKEN:
  volumes:
    - data:/data:ro # for the worker's weights.cache, under the same path
    - vllm-cache:/root/.cache
  depends_on: # which mounts `data` first, and so gives it its owner
    topics: {condition: service_completed_successfully}
  healthcheck:
    test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health', timeout=8)"]
    interval: 15s
    timeout: 10s
    start_period: 30m

services:
  learner:
    command: >-
      learner ${STREAM_RL_CONFIG:-calculator.yaml} --json-logs data.train=null model.device=cuda model.dtype=bfloat16
      broker=kafka:9092 run.dir=/data/run telemetry.host=0.0.0.0 telemetry.port=9400 ${STREAM_RL_OVERRIDES:-}
    deploy:
      resources: {reservations: {devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]}}

  vllm:
    <<: *vllm
    networks: [engine]
    deploy:
      resources: {reservations: {devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]}}

  worker:
    container_name: ${COMPOSE_PROJECT_NAME}-worker # makes Compose refuse --scale, since a server serves one worker
    command: >-
      worker ${STREAM_RL_CONFIG:-calculator.yaml} --json-logs model.device=cpu model.dtype=bfloat16
      rollout.engine=vllm rollout.base_url=http://vllm:8000 weights.cache=/data/run/weight-cache
      broker=kafka:9092 run.dir=/data/run telemetry.host=0.0.0.0 telemetry.port=9400 ${STREAM_RL_OVERRIDES:-}
    networks: [default, engine]
    depends_on:
      vllm: {condition: service_healthy}

  vllm-2:
    <<: *vllm
    profiles: [second-worker]
    networks: [engine-2]
    deploy:
      resources: {reservations: {devices: [{driver: nvidia, device_ids: ["2"], capabilities: [gpu]}]}}

  worker-2:
    extends: {file: docker-compose.yml, service: worker}
    profiles: [second-worker]
    container_name: ${COMPOSE_PROJECT_NAME}-worker-2
    command: >-
      worker ${STREAM_RL_CONFIG:-calculator.yaml} --json-logs model.device=cpu model.dtype=bfloat16
      rollout.engine=vllm rollout.base_url=http://vllm-2:8000 weights.cache=/data/run/weight-cache
      broker=kafka:9092 run.dir=/data/run telemetry.host=0.0.0.0 telemetry.port=9400 ${STREAM_RL_OVERRIDES:-}
    networks:
      default: {aliases: [worker]} # the name under which Prometheus finds workers
      engine-2:
    depends_on:
      vllm-2: {condition: service_healthy}

networks:
  engine:
  engine-2:

volumes:
  vllm-cache:
