# The settings that behaviour cloning reads, of those that depend on the algorithm, and their defaults.
data: {train: [], max_episodes: null, epochs: 20}
model: {hidden: [256, 256], activation: relu, normalize_observations: true, heads: {}}
algorithm: {minibatch_size: 256}
buffer: {on_disk: false}
optim: {lr: 1.0e-3, eps: 1.0e-8, max_grad_norm: 10.0}
