"""Prompts in: reading rows, turning them into tasks, and the order they are trained in."""
