"""`rltrain audit`: tries a run's reward before training, to see whether it can be gamed or cannot be earned."""
