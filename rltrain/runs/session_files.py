"""The folders that `Session.save` and `Session.export` write. The user names them, so they may hold other files."""

import logging
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from rltrain.errors import InputError
from rltrain.runs import atomic
from rltrain.runs.checkpoints import MANIFEST, Checkpoint, DamagedError, Manifest, open_checkpoint, write_manifest
from rltrain.runs.endings import naming_the_cause
from rltrain.runs.folder import RunFolder
from rltrain.runs.model_card import CARD, has_users_card
from rltrain.runs.signals import deferring_signals

log = logging.getLogger(__name__)

_WEIGHTS = re.compile(
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(adapter_)?config\.json|base_quantization\.json"
)
"""An earlier export's would be loaded in place of the new ones."""


def save(folder: str | os.PathLike[str], manifest: Manifest, config: str, write_policy: Callable[[Path], None]) -> Path:
    path = _absolute(folder)
    taken = [name for name in ("config.yaml", "policy", MANIFEST) if os.path.lexists(path / name)]
    if taken and not ((path / MANIFEST).is_file() and (path / "policy").is_dir()):
        raise InputError(f"{path} holds a {taken[0]} that is no checkpoint's. Save to another folder.")
    with _adding_to(path) as staged:
        staged.mkdir()
        (staged / "config.yaml").write_text(config, encoding="utf-8")
        write_policy(staged / "policy")
        write_manifest(staged, manifest)
    return path


def open_saved(folder: str | os.PathLike[str]) -> Checkpoint:
    path = _absolute(folder)
    try:
        checkpoint = open_checkpoint(path)
    except DamagedError as error:
        if not path.exists():
            raise InputError(f"{path} does not exist.") from None
        advice = "A run's are in checkpoints/step_N." if RunFolder(path).record.exists() else ""
        advice = advice or "To start from an exported model, set model.path."
        raise InputError(f"{path} is not a complete checkpoint: {error}. {advice}") from None
    if not (path / "policy").is_dir():
        raise InputError(f"{path} holds no weights: its run only sampled.")
    return checkpoint


def export(folder: str | os.PathLike[str], sources: Collection[str], write: Callable[[Path], None]) -> Path:
    """`sources` are the models that the session has loaded. Its checkpoints and adapters depend on them."""
    path = _absolute(folder)
    if any(path.resolve() == Path(source).resolve() for source in sources):
        raise InputError(f"{path} holds the model that this session started from. Export to another folder.")
    with _adding_to(path, outdated=_WEIGHTS) as staged:
        write(staged)
        if has_users_card(path):
            log.warning(f"{path / CARD} is yours, so it is left as it is. Delete it to get a card for these weights.")
            atomic.erase(staged / CARD)
        held = {entry.name for entry in path.iterdir()}
        replaced = sorted(name for name in held if (staged / name).exists() or _WEIGHTS.fullmatch(name))
        if replaced and not any(name.endswith(".safetensors") for name in replaced):
            raise InputError(f"{path} holds a {replaced[0]} that is no export's. Export to another folder.")
    return path


def _absolute(folder: str | os.PathLike[str]) -> Path:
    if not isinstance(folder, str | os.PathLike) or folder == "":
        raise InputError(f"A folder should be a path, not {folder!r:.40}.")
    path = Path(os.path.expanduser(folder)).absolute()
    if path.is_file():
        raise InputError(f"{path} is a file. Name a folder.")
    return path


@contextmanager
def _adding_to(folder: Path, outdated: re.Pattern[str] | None = None) -> Iterator[Path]:
    """Yields a path to write a folder to. Only once that is whole on disk do its entries replace those in `folder`."""
    whole = folder / ".new"
    with naming_the_cause():
        with atomic.staged(whole) as staged:
            yield staged
        new = sorted(whole.iterdir(), key=lambda entry: entry.name == MANIFEST)
        old = {entry for entry in folder.iterdir() if outdated and outdated.fullmatch(entry.name)}
        with deferring_signals():  # In between, the folder is neither the old one nor the new.
            for entry in new:
                if (target := folder / entry.name).is_dir():
                    atomic.remove(target)
                old.discard(entry.replace(target))
        for entry in [*old, whole]:
            atomic.erase(entry)
