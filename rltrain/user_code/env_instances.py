"""Gives each episode an environment of its own."""

import copy
import logging
import random
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any

from rlgym import OutageError, Task, TextEnv, registry
from rltrain.user_code.env_copies import Copier

log = logging.getLogger(__name__)

_CHEAP_S = 0.02
_TRIAL_BUILDS, _TRIAL_S = 3, 0.5
_FREE_CHECK_S, _CHECK_SHARE = 1.0, 0.05
"""Shared parts are checked after every episode for this long, and from then on for this share of the time."""


@dataclass(frozen=True)
class EnvSpec:
    """How to build an environment, in any process."""

    factory: registry.Factory | str
    args: dict[str, Any]
    alone: bool = False
    """An evaluation set's own environment, which scores by itself whatever `reward.function` or `reward.terms` say."""
    splits: tuple[str, ...] = ()
    """Those for which `tasks` leaves something in the environment, so that calling it is part of building one."""


@dataclass(frozen=True)
class Instance:
    """One episode's environment."""

    env: TextEnv
    shares_state: bool
    """Whether it has parts in common with other episodes' that they could change."""


class EnvInstances:
    """An environment that is cheap to build is built for each episode. Any other is built once, and copied.

    So is an instance, whose random generators each copy needs its own of, and a factory's one and only object.
    """

    def __init__(self, spec: EnvSpec) -> None:
        self._spec, self._copier = spec, None
        self._checking_s, self._since = 0.0, monotonic()
        # A first build may be slow only because it imports something or fills a cache.
        for _ in range(_TRIAL_BUILDS):
            began = monotonic()
            self.example = self._build()
            is_cheap = monotonic() - began < _CHEAP_S
            if registry.is_instance(spec.factory):
                break
            # A factory may give one object each time, as it does under `functools.cache`.
            if is_cheap and registry.build(spec.factory, spec.args) is not self.example:
                return
            if is_cheap or monotonic() - self._since > _TRIAL_S:
                break
        with suppress(Exception):  # Building it each time is slow, but right.
            copier = Copier(self.example)
            copier.copy(0)
            self._copier = copier

    def make(self, task: Task, seed: int) -> Instance:
        """It has been given the task, since `prompt` may keep something for the episode."""
        seed_generators(seed)
        copier = self._copier
        env = copier.copy(seed) if copier else self._build()
        if env is self.example:
            raise OutageError(
                f"the factory of {type(env).__name__} gives the same object each time, and that cannot be copied for "
                "each episode. Let it build a new one"
            )
        # What `prompt` wrote into the task when it was rendered is what the policy has read, and must stay.
        env.prompt(copy.deepcopy(replace(task, transcript=[])))
        return Instance(env, bool(copier and copier.shares_state))

    def was_disturbed(self, instance: Instance) -> bool:
        """Whether an episode has changed what this one shared with it. From then on, each is built anew."""
        if not instance.shares_state:
            return False
        began = monotonic()
        if self._copier and self._checking_s < _FREE_CHECK_S + _CHECK_SHARE * (began - self._since):
            if part := self._copier.changed_part():
                self._copier = None
                log.warning(
                    f"Episodes change a {part} of {type(self.example).__name__} that cannot be copied for each, so the "
                    "environment is now built for each. To share what is slow to build, keep it in the class or module."
                )
            self._checking_s += monotonic() - began
        return self._copier is None

    def _build(self) -> TextEnv:
        env = registry.build(self._spec.factory, self._spec.args)
        for split in self._spec.splits:
            list(env.tasks(split) or ())
        return env


def seed_generators(seed: int) -> None:
    """Code that draws random numbers then draws the same ones whichever worker runs it, and after a resume."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
