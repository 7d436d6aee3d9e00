kind: control
seed: 0
env:
  id: gymnasium:Pendulum-v1
  args:
    wrappers:
    - NormalizeReward
  num_envs: 2
data:
  train: null
  max_episodes: null
  epochs: null
model:
  hidden:
  - 4
  activation: tanh
  normalize_observations: true
  heads: {}
  policies: shared
  central_critic: false
rollout:
  steps_per_env: 8
algorithm:
  name: ppo
  gamma: 0.99
  minibatch_size: 8
  update_epochs: 10
  gae_lambda: 0.95
  clip: 0.2
  ratio: joint
  entropy_coef: 0.0
  value_coef: 0.5
  normalize: true
  normalize_rewards: true
  warmup_env_steps: null
  updates_per_env_step: null
  n_step: null
  tau: null
  epsilon:
    start: null
    end: null
    env_steps: null
  target_entropy: null
buffer:
  capacity: null
  on_disk: null
  prioritized: null
  alpha: null
  beta: null
optim:
  lr: 0.0003
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-05
  weight_decay: 0.0
  max_grad_norm: 0.5
  schedule: constant
  warmup_steps: 0
  min_lr_ratio: 0.0
trainer:
  total_env_steps: 32
  device: auto
  threads: null
eval:
  episodes: 1
  every: 0
  max_steps: 100000
run:
  save_every: 0
  save_in_background: false
  time_limit_s: null
  keep: null
  resume: auto
log:
  tensorboard: false
  wandb: null
