"""Runs the user's functions and environments: their arguments, copies, deadlines and errors."""
