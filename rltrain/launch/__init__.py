"""Checks a run's input, cheapest first, builds its parts and hands them to the training loop."""
