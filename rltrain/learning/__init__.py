"""From a batch of trajectories to an update: advantages, losses and mini-batches."""
