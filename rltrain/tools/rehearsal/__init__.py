"""Shrinks a cluster recipe until it runs on a CPU, and says what that leaves out."""
