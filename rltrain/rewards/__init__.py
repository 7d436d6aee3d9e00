"""Reward functions, judges and reward models, and the processes that run them."""
