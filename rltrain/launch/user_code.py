"""The user's code in a run: holds its files as they are at the start, and records which version of it runs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rlgym import names, pinning, registry
from rltrain.algorithms.registry import users_registered
from rltrain.config.identity import objects_of
from rltrain.config.keys import within
from rltrain.config.load import AnyConfig
from rltrain.config.paths import code_places, named_in
from rltrain.errors import InputError, describe_file_error
from rltrain.runs.provenance import Provenance
from rltrain.user_code.objects import PythonObject
from rltrain.user_code.state import ChangeWatch, changed_variables

log = logging.getLogger(__name__)

_FOR_EACH_EPISODE = ("env", "eval", "agent.tools")
"""An instance that is given for one of these is copied for each episode."""


@contextmanager
def pinned_code(config: AnyConfig, provenance: Provenance | None = None) -> Iterator[None]:
    """Every process of the run loads the user's files as they are now, however late it starts."""
    _require_objects(config)
    objects = _code_objects(config)
    references = [registry.reference(name) for name in named_in(code_places(config)) if not names.is_object_name(name)]
    references += [f"{module}:" for one in objects.values() for module in one.fingerprint.modules]
    try:
        files = pinning.read_sources(references)
    except OSError as error:
        raise InputError(describe_file_error(error, "read")) from None
    if provenance:
        provenance.add_code(files)
        provenance.add_objects(objects | _known_by_name_here(config))
    _warn_of_state(_in_workers(config))
    with pinning.holding(files):
        yield


def watch_objects(config: AnyConfig) -> ChangeWatch:
    return ChangeWatch(_in_workers(config))


def _in_workers(config: AnyConfig) -> dict[str, PythonObject]:
    """The objects that are sent to worker processes once, as the run starts."""
    if config.kind == "control":
        return {}
    here = ["algorithm"] if config.rollout.max_staleness else ["algorithm", "rollout.filter"]
    return {key: named for key, named in _code_objects(config).items() if not within(key, *here)}


def _code_objects(config: AnyConfig) -> dict[str, PythonObject]:
    return {key: one for key, one in objects_of(config).items() if isinstance(one, PythonObject) and not one.is_data}


def _known_by_name_here(config: AnyConfig) -> dict[str, PythonObject]:
    """What the calling script has defined or registered. Its name is all that the settings have, as with a file."""
    found = users_registered(config.algorithm) if config.kind == "language" else {}
    for name in named_in(code_places(config)):
        with suppress(names.UnknownNameError):  # Loading it will say so.
            if registry.reference(name).startswith("__main__:"):
                found[name.removeprefix("__main__:")] = registry.load(registry.find(name), {})
    return {key: PythonObject.of(value) for key, value in found.items()}


def _require_objects(config: AnyConfig) -> None:
    if lost := [key for key, name in objects_of(config).items() if not isinstance(name, PythonObject)]:
        were, them = ("were Python objects", "them") if lost[1:] else ("was a Python object", "it")
        raise InputError(
            f"{' and '.join(lost)} {were}, which stored settings cannot repeat. Call rltrain.train with {them} as "
            f"before, or put {them} in a file and name that: file.py:name for code, or the path of data."
        )


def _warn_of_state(objects: dict[str, PythonObject]) -> None:
    for key, named in objects.items():
        if changed := changed_variables(named, is_shared=not within(key, *_FOR_EACH_EPISODE)):
            log.warning(
                f"{key} changes {', '.join(changed[:3])}. Each worker process that runs it changes a copy of its own, "
                "which your script does not see, and which starts afresh when the worker or the run starts again."
            )
