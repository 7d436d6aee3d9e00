kind: control
seed: 0
env:
  id: gymnasium:Pendulum-v1
  args: {}
  num_envs: 2
data:
  train: null
  max_episodes: null
  epochs: null
model:
  hidden:
  - 4
  activation: relu
  normalize_observations: true
  heads: null
  policies: null
  central_critic: null
rollout:
  steps_per_env: 8
algorithm:
  name: sac
  gamma: 0.99
  minibatch_size: 8
  update_epochs: null
  gae_lambda: null
  clip: null
  ratio: null
  entropy_coef: null
  value_coef: null
  normalize: null
  normalize_rewards: null
  warmup_env_steps: 8
  updates_per_env_step: 1.0
  n_step: 1
  tau: 0.005
  epsilon:
    start: null
    end: null
    env_steps: null
  target_entropy: auto
buffer:
  capacity: 64
  on_disk: false
  prioritized: false
  alpha: 0.6
  beta: 0.4
optim:
  lr: 0.0003
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.0
  max_grad_norm: null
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
