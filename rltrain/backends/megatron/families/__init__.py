"""One file for each kind of model, named for its `model_type`, that defines `FAMILY`."""

import importlib
import pkgutil

from rltrain.backends.megatron.family import Family


def families() -> dict[str, Family]:
    """By transformers' `model_type`, which is the name of the file."""
    return {name: importlib.import_module(f"{__name__}.{name}").FAMILY for _, name, _ in pkgutil.iter_modules(__path__)}
