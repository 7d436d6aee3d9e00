"""A model's download from the Hub, which transformers does: what it would skip in silence, and its errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from safetensors import SafetensorError

from rltrain.errors import InputError, describe, describe_with_cause

_OPTIONAL = ("generation_config.json", "tokenizer_config.json", "chat_template.jinja")
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Without its progress bars and warnings, which speak of calls that the user did not make."""
    logging: Any = transformers.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **{**kwargs, "disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


@contextmanager
def loading(path: str) -> Iterator[None]:
    """Turns whatever fails while the model `path` is downloaded or read into an `InputError`."""
    try:
        with quiet_transformers():
            yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = describe(error)
        if not Path(path).is_dir() and path.startswith((".", "/", "~")):
            cause = "There is no such folder."
        elif not Path(path).is_dir():
            cause = (
                f"It is not a folder here, so it was taken for a Hub name. {describe_with_cause(error)} If the "
                "download broke off, run the same command again: files that arrived whole are kept in "
                f"{constants.HF_HUB_CACHE}. HF_HOME chooses another place."
            )
        if isinstance(error, SafetensorError):
            cause = f"A file of its weights is cut short or damaged: download or copy it again. {cause}"
        raise InputError(f"Cannot load the model {path}. {cause}") from None


def fetch_optional_files(path: str) -> None:
    """transformers takes one that it cannot reach for absent, and the run would lose its end tokens or its template.

    A model whose weights are in the cache is left alone, so that it loads without a network.
    """
    if Path(path).is_dir() or constants.HF_HUB_OFFLINE:
        return
    if not any(isinstance(try_to_load_from_cache(path, name), str) for name in _WEIGHTS):
        for name in _OPTIONAL:
            if try_to_load_from_cache(path, name) is None:
                _fetch_unless_absent(path, name)


def _fetch_unless_absent(path: str, name: str) -> None:
    """Goes by the status, since a mirror's 404 may lack the header by which huggingface_hub knows an absent file."""
    try:
        hf_hub_download(path, name)
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        refusal = error if isinstance(error, HfHubHTTPError) else error.__cause__
        if not (isinstance(refusal, HfHubHTTPError) and refusal.response.status_code == 404):
            raise
