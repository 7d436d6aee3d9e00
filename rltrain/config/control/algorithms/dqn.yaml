# The settings that DQN reads, of those that depend on the algorithm, and their defaults.
env: {num_envs: 4}
model: {hidden: [128, 128], activation: relu, normalize_observations: true}
rollout: {steps_per_env: 250}
algorithm:
  gamma: 0.99
  minibatch_size: 128
  warmup_env_steps: 1000
  updates_per_env_step: 0.25
  n_step: 3
  tau: 0.01
  epsilon: {start: 1.0, end: 0.05, env_steps: 10000}
buffer: {capacity: 100000, on_disk: false, prioritized: false, alpha: 0.6, beta: 0.4}
optim: {lr: 5.0e-4, eps: 1.0e-8, max_grad_norm: 10.0}
trainer: {total_env_steps: 50000}
