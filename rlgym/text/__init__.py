"""Environments whose observations and actions are text."""
