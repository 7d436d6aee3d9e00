"""Calls to an object in another process."""
