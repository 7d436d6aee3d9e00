"""One file for each kind of model, named for its `model_type`, that defines `FAMILY`."""
