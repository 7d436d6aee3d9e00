"""What is installed, by its metadata alone."""

import os
import platform
import sys
from collections.abc import Iterator
from importlib import metadata
from importlib.util import cache_from_source, find_spec
from pathlib import Path

import rltrain
from rltrain.tools.doctor.finding import REINSTALL, Finding

_PINNED_EXTRAS = ("vllm", "megatron", "flash-attn", "bitsandbytes")
_BUILT_ON_TORCH = ("vllm", "torchvision", "torchaudio", "megatron-core", "peft")


def version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def python() -> Iterator[Finding]:
    yield Finding("ok", f"{platform.python_version()} on {platform.system()} {platform.machine()}, in {sys.prefix}")


def versions() -> Iterator[Finding]:
    """The bounds and pins are those that the packages declare, so none is repeated here."""
    if not (own := version("rltrain")):
        fix = "Install it: `uv sync` or `pip install .` in the checkout."
        yield Finding("warning", "rltrain is not installed, so versions are unchecked and vLLM needs a GPU.", fix)
        return
    conflicts = [*_conflicts("rltrain", ""), *(c for extra in _PINNED_EXTRAS for c in _conflicts("rltrain", extra))]
    for name in filter(version, _BUILT_ON_TORCH):
        conflicts += _conflicts(name, "", among=("torch", "transformers"))
    yield from dict.fromkeys(conflicts) or [Finding("ok", f"rltrain {own}, with the versions that it needs")]


def _conflicts(owner: str, extra: str, among: tuple[str, ...] = ()) -> Iterator[Finding]:
    """A package of an extra may be missing."""
    from packaging.requirements import Requirement

    for needed in map(Requirement, metadata.requires(owner) or ()):
        if (among and needed.name not in among) or (needed.marker and not needed.marker.evaluate({"extra": extra})):
            continue
        found, wanted = version(needed.name), f"{needed.name}{needed.specifier}"
        fix = f"pip install '{wanted}'. {REINSTALL}"
        if found and not needed.specifier.contains(found, prereleases=True):
            yield Finding("problem", f"{owner} needs {wanted}, and {found} is installed.", fix)
        elif not (found or extra):
            yield Finding("problem", f"{owner} needs {wanted}, which is not installed.", fix)


def rlgym_clash() -> Iterator[Finding]:
    """The Rocket League project of that name has `rlgym` and several `rlgym-*` distributions, all in one folder."""
    names = {str(found.name).lower().replace("_", "-"): found for found in metadata.distributions()}
    others = sorted(
        name
        for name, found in names.items()
        if name == "rlgym" or (name.startswith("rlgym-") and any(f.parts[0] == "rlgym" for f in found.files or ()))
    )
    ours, spec = Path(rltrain.__file__).parents[1] / "rlgym", find_spec("rlgym")
    place = Path(next(iter(spec.submodule_search_locations or ()), spec.origin or "")) if spec else None
    if others:
        yield Finding(
            "problem",
            f"An unrelated project's {', '.join(others)} is installed, and clashes with rltrain's rlgym.",
            f"pip uninstall {' '.join(others)}, then install rltrain again. Give that project its own environment.",
        )
    elif place is None:
        yield Finding("problem", "rltrain's rlgym package is missing.", "Install rltrain again.")
    elif place.resolve() != ours.resolve():
        yield Finding("problem", f"{place} hides rltrain's rlgym.", "Rename it, or take its folder off PYTHONPATH.")
    else:
        yield Finding("ok", "rltrain's own")


def bytecode() -> Iterator[Finding]:
    source = (spec := find_spec("torch")) and spec.origin
    if not source or os.path.exists(cache_from_source(source)):
        return
    if sys.dont_write_bytecode or not (sys.pycache_prefix or os.access(os.path.dirname(source), os.W_OK)):
        yield Finding(
            "warning",
            "torch has no bytecode and can get none, so each process compiles it, and Ray may time out as it starts.",
            f"python -m compileall -q {Path(source).parents[1]}",
        )
