kind: language
seed: 0
model:
  path: /stored/base
  dtype: auto
  flash_attn: auto
  forward: auto
  gradient_checkpointing: false
  freeze_embeddings: false
  trust_remote_code: false
  lora:
    rank: 2
    alpha: 4.0
    target_modules: []
    init: null
    use_tokenizer: true
chat:
  system_prompt: null
  template: null
  template_args: {}
  templated: null
  date: '2026-12-31T19:00:10'
data:
  train:
  - /stored/prompts.jsonl
  test: []
  subset: null
  split: train
  prompt_key: null
  answer_key: null
  shuffle: true
  epochs: null
  fill_last_batch: true
  max_prompt_tokens: null
  image_key: null
  max_image_side: null
  env_key: null
env:
  id: null
  args: {}
  named: {}
agent:
  tools: []
  call_format: auto
  max_turns: 8
  max_tokens: null
  timeout_s: null
  tool_timeout_s: 60.0
  idle_timeout_s: null
  tool_concurrency: 256
  max_observation_chars: 4000
  policy_names: []
reward:
  function: /stored/reward.py:score
  args: {}
  terms: []
  length_penalty:
    free_tokens: null
    full_tokens: null
    coef: 1.0
  noise: 0.0
  timeout_s: 30.0
  workers: 1
  on_timeout: worst
  on_error: worst
  on_truncated: score
  max_failure_rate: 0.5
  patience: 3
rollout:
  engine: auto
  replicas: null
  tp: 1
  engine_groups: []
  fp8: false
  vllm: {}
  transport: auto
  on_policy: false
  routing_replay: false
  prompts_per_step: 2
  group_size: 4
  max_new_tokens: 6
  function: null
  args: {}
  filter: null
  max_oversampling: 4.0
  temperature: 1.0
  stop: []
  cache_tokens: null
  max_staleness: 0
  save: true
  only: false
  load: null
algorithm:
  advantage: gae
  normalize: null
  gamma: 1.0
  gae_lambda: 1.0
  loss: ppo
  clip: 0.2
  clip_high: null
  dual_clip: null
  entropy_coef: 0.0
  tis_cap: 2.0
  aggregation: token_mean
  minibatch_size: null
  update_epochs: 1
  timeout_s: 300.0
  kl:
    coef: 0.0
    in: loss
    estimator: k3
    cap: null
distill:
  teacher: null
  engine_group: null
  coef: 1.0
  only: false
critic:
  path: null
  lr: 1.0e-05
  value_clip: 0.5
  warmup_steps: 0
  only: false
optim:
  lr: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 0.001
  weight_decay: 0.0
  max_grad_norm: 1.0
  schedule: constant
  warmup_steps: 0
  warmup_ratio: 0.0
  min_lr_ratio: 0.0
trainer:
  backend: fsdp
  workers: 1
  device: auto
  steps: 2
  micro_batch_tokens: null
  parallel:
    tp: 1
    pp: 1
    cp: 1
    ep: 1
  fsdp:
    shard_size: null
    reshard: true
    cpu_offload: false
  megatron:
    sequence_parallel: true
    virtual_stages: 1
    stage_layers: []
    expert_tp: 1
    offload: false
    cpu_adam: false
    train_mtp: false
    fp8: false
    deepep: false
    args: {}
cluster:
  address: null
  share_devices: auto
  timeout_s: 1800.0
  max_restarts: 3
check:
  max_logprob_gap: null
  patience: 3
  on_breach: stop
eval:
  datasets: []
  every: 0
  temperature: 0.0
run:
  save_every: 1
  save_in_background: false
  time_limit_s: null
  keep: null
  resume: auto
log:
  tensorboard: false
  wandb: null
