kind: control
seed: 0
env:
  id: gymnasium:CartPole-v1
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
  name: dqn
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
  updates_per_env_step: 0.25
  n_step: 3
  tau: 0.01
  epsilon:
    start: 1.0
    end: 0.05
    env_steps: 10000
  target_entropy: null
buffer:
  capacity: 64
  on_disk: false
  prioritized: true
  alpha: 0.6
  beta: 0.4
optim:
  lr: 0.0005
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.0
  max_grad_norm: 10.0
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
