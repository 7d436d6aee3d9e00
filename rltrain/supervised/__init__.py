"""Training on responses that the data holds. `loop.py` is the step that the kinds share, and each adds its loss."""
