# The settings that SAC reads, of those that depend on the algorithm, and their defaults.
env: {num_envs: 1}
model: {hidden: [256, 256], activation: relu, normalize_observations: true}
rollout: {steps_per_env: 1000}
algorithm:
  gamma: 0.99
  minibatch_size: 256
  warmup_env_steps: 1000
  updates_per_env_step: 1.0
  n_step: 1
  tau: 0.005
  target_entropy: auto
buffer: {capacity: 1000000, on_disk: false, prioritized: false, alpha: 0.6, beta: 0.4}
optim: {lr: 3.0e-4, eps: 1.0e-8, max_grad_norm: null}
trainer: {total_env_steps: 100000}
