"""What a model that trains on a CPU does for speed and memory."""
