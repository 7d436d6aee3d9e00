# The settings that PPO reads, of those that depend on the algorithm, and their defaults.
env: {num_envs: 8}
model:
  hidden: [64, 64]
  activation: tanh
  normalize_observations: true
  heads: {}
  policies: shared
  central_critic: false
rollout: {steps_per_env: 128}
algorithm:
  gamma: 0.99
  minibatch_size: 256
  update_epochs: 10
  gae_lambda: 0.95
  clip: 0.2
  ratio: joint
  entropy_coef: 0.0
  value_coef: 0.5
  normalize: true
  normalize_rewards: true
optim: {lr: 3.0e-4, eps: 1.0e-5, max_grad_norm: 0.5}
trainer: {total_env_steps: 100000}
