# Written by `make generated`. Hydra overrides only the keys that a file lists.
# So rLLM's keys are listed too: setting one gives the hint that stands here as its value.
run:
  name: default
  dir: ''
  seed: 0
  code: null
broker: auto
kafka:
  partitions: 16
  replication_factor: null
  keep_updates: null
  security_protocol: PLAINTEXT
  sasl_mechanism: PLAIN
  username: null
  password: null
  token_provider: null
  ca_file: null
  cert_file: null
  key_file: null
  connect_timeout: 15.0
  sasl_extensions: {}
  fixed_topic_settings: []
model:
  name: ''
  dtype: auto
  device: auto
  lora:
    rank: 0
    alpha: 32.0
    targets: []
agent:
  class: stream_rl:ToolAgent
  args: {}
  run: null
  command: null
  reward_fn: null
  group_reward_fn: null
  max_steps: Use `rollout.max_steps`.
  trajectory_timeout: Use `rollout.group_timeout`, which covers all the episodes of a task.
env:
  class: stream_rl:ToolEnvironment
  args: {}
data:
  train: null
  val: null
  holdout: 0
  fields: {}
  encoding: null
  curriculum: false
  demonstrations: null
  train_files: Use `data.train`.
  val_files: Use `data.val`.
  train_batch_size: Use `train.groups_per_update`.
  max_prompt_length: Use `rollout.max_prompt_length`.
  max_response_length: Use `rollout.max_response_length`.
rollout:
  engine: auto
  base_url: null
  workers: 1
  group_size: 8
  max_staleness: 1
  temperature: 1.0
  disable_thinking: false
  max_prompt_length: 2048
  max_response_length: 2048
  max_step_tokens: null
  stop: []
  setup: null
  max_steps: null
  concurrency: 256
  cache_tokens: null
  env_timeout: 120.0
  group_timeout: 3600.0
  gpus: null
  tensor_parallel: 1
  gpu_memory: null
  vllm_args: []
  precision: auto
validation:
  max_tasks: null
  samples: 1
  temperature: null
  top_p: 1.0
  top_k: 0
algorithm:
  name: grpo
  advantage: null
  loss: ppo
  normalize_std: true
  clip: 0.2
  clip_high: null
  max_importance_weight: 2.0
  max_drift: null
  kl_coef: 0.0
  entropy_coef: 0.0
  gamma: 1.0
  gae_lambda: 1.0
  value_coef: 0.5
  value_clip: 0.2
  teacher: null
  teacher_coef: 1.0
  adv_estimator: 'Use `algorithm.name`: `grpo` for grpo, `rloo` for loop, and `ppo` for gae.'
  lam: Use `algorithm.gae_lambda`.
train:
  updates: 100
  groups_per_update: 32
  batch_timeout: 60.0
  lr: 1.0e-06
  value_lr: 0.0001
  warmup_updates: 0
  lr_schedule: constant
  demonstration_updates: null
  weight_decay: 0.0
  max_grad_norm: 1.0
  epochs: 1
  minibatches: 1
  checkpoint_every: 10
  val_every: 10
  patience: 50
serve:
  port: null
  host: 127.0.0.1
  max_queue: 512
  episodes_per_update: 32
  reward_window: 600.0
  unrated: auto
  max_age: null
  max_drop: 0.05
  feedback_days: 30.0
  spool: ''
  spool_bytes: 1073741824
  promote: checked
  canary: null
  upstream:
    base_url: ''
    model: ''
    timeout: 600.0
learner:
  max_tokens_per_row: 4096
  activation_checkpointing: null
  gpus: null
  fsdp: false
  accelerate_config: null
weights:
  store: ''
  full_every: 10
  cache: ''
telemetry:
  port: null
  host: 127.0.0.1
  trackers: []
sources: {}
actor_rollout_ref:
  model:
    path: Use `model.name`.
  rollout:
    n: Use `rollout.group_size`.
    temperature: Use `rollout.temperature`.
    top_p: Training refuses it, because cutting the distribution biases the ratio between learner and sampler. Lower `rollout.temperature` instead. Evaluation takes `validation.top_p`.
    top_k: Training refuses it, because cutting the distribution biases the ratio between learner and sampler. Lower `rollout.temperature` instead. Evaluation takes `validation.top_k`.
    val_kwargs:
      n: Use `validation.samples`.
      temperature: Use `validation.temperature`.
      top_p: Use `validation.top_p`.
  actor:
    optim:
      lr: Use `train.lr`.
      lr_warmup_steps: Use `train.warmup_updates`.
    ppo_mini_batch_size: Use `train.minibatches`, which is their number and not their size.
    ppo_epochs: Use `train.epochs`.
    grad_clip: Use `train.max_grad_norm`.
    ppo_max_token_len_per_gpu: Use `learner.max_tokens_per_row`.
    clip_ratio_low: Use `algorithm.clip`.
    clip_ratio_high: Use `algorithm.clip_high`.
    use_kl_loss: Use `algorithm.kl_coef`, which turns the term on when it is above 0.
    kl_loss_coef: Use `algorithm.kl_coef`.
    entropy_coeff: Use `algorithm.entropy_coef`.
    loss_agg_mode: 'Leave it out: the loss is always the mean over tokens.'
critic:
  optim:
    lr: Use `train.value_lr`. The critic is a head on the policy.
  cliprange_value: Use `algorithm.value_clip`.
trainer:
  total_training_steps: Use `train.updates`.
  total_epochs: Use `train.updates`, which counts batches and not passes over the data.
  save_freq: Use `train.checkpoint_every`.
  test_freq: Use `train.val_every`.
  experiment_name: Use `run.name`.
  default_local_dir: Use `run.dir`.
