"""The advantages and losses that a setting can name, built in or the user's, and what each one needs of a run."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from rltrain.algorithms.function import OfferedArguments, Target, TensorFunction
from rltrain.config.schema import Config
from rltrain.config.schema.algorithm import ADVANTAGE_SETTINGS, LOSS_SETTINGS, PAIR_LOSSES, AlgorithmConfig
from rltrain.errors import InputError, suggest
from rltrain.redaction import excerpt
from rltrain.user_code.function import parameters_of

F = TypeVar("F", bound=Callable[..., Any])


class FunctionRegistry:
    """The functions of one kind, by name."""

    def __init__(self, offered: OfferedArguments) -> None:
        self.offered = offered
        self.functions: dict[str, Callable[..., Any]] = {}
        self.built_in: frozenset[str] = frozenset()

    def seal(self) -> None:
        """Makes the functions that are registered so far the built-in ones."""
        self.built_in = frozenset(self.functions)

    def register(self, name: str) -> Callable[[F], F]:
        decorator = self.offered.key.replace("algorithm.", "register_")
        if not isinstance(name, str) or not re.fullmatch(r"[\w.+-]+", name):
            raise InputError(f'{decorator} takes a name, as in @rltrain.{decorator}("mine"), not {excerpt(name)}.')
        if name in self.built_in:
            raise InputError(f'{decorator}: "{name}" is built in. Choose another name.')

        def add(function: F) -> F:
            self.functions[name] = function
            return function

        return add

    def find(self, choice: Target, config: AlgorithmConfig, args: Mapping[str, Any]) -> TensorFunction:
        built_in = isinstance(choice, str) and choice in self.built_in
        return TensorFunction(self._resolve(choice), self.offered, config, args, built_in)

    def asks_for(self, choice: Target, argument: str) -> bool:
        return argument in parameters_of(self.offered.key, self._resolve(choice), self.offered.inputs).named

    def is_of_pairs(self, choice: Target) -> bool:
        """Such a loss has no function here, since it is no function of one trajectory's tokens."""
        return self.offered.key == "algorithm.loss" and choice in PAIR_LOSSES and choice not in self.functions

    def _resolve(self, choice: Target) -> Target:
        if not isinstance(choice, str) or ":" in choice:
            return choice
        if self.is_of_pairs(choice):
            raise InputError(
                f"algorithm.loss={choice} compares pairs. Set kind=dpo or, in a session, call forward_backward_pairs."
            )
        if choice not in self.functions:
            raise InputError(
                f'{self.offered.key}: there is no "{choice}".{suggest(choice, self.functions)} '
                f"Use {', '.join(self.functions)} or file.py:name."
            )
        return self.functions[choice]


ADVANTAGES = FunctionRegistry(
    OfferedArguments(
        "algorithm.advantage",
        basic=("rewards", "mask", "groups"),
        on_request=("values", "rewards_fp64", "reward_scale"),
        settings=ADVANTAGE_SETTINGS,
    )
)
LOSSES = FunctionRegistry(
    OfferedArguments(
        "algorithm.loss",
        basic=("logprobs", "old_logprobs", "advantages", "mask"),
        on_request=("entropy", "reference_logprobs", "sampler_logprobs", "teacher_logprobs", "token_ids", "step"),
        settings=LOSS_SETTINGS,
    )
)


def register_advantage(name: str) -> Callable[[F], F]:
    """A decorator after which `algorithm.advantage` takes `name`. A later function of that name replaces it."""
    return ADVANTAGES.register(name)


def register_loss(name: str) -> Callable[[F], F]:
    """A decorator after which `algorithm.loss` and a `Session` take `name`. A later one of that name replaces it."""
    return LOSSES.register(name)


def find_advantage(config: AlgorithmConfig) -> TensorFunction:
    return ADVANTAGES.find(config.advantage, config, config.advantage_args)


def find_loss(
    config: AlgorithmConfig, loss: Target | None = None, args: Mapping[str, Any] | None = None
) -> TensorFunction:
    """`loss` and `args` stand in for `algorithm.loss` and `algorithm.loss_args`."""
    function = LOSSES.find(config.loss if loss is None else loss, config, config.loss_args if args is None else args)
    if "logprobs" not in function.takes and "entropy" not in function.takes:
        raise InputError('algorithm.loss: it should take the argument "logprobs": only that and "entropy" can learn.')
    return function


def check_algorithm(config: Config) -> None:
    """Refuses a run whose advantage or loss cannot be called, or has a setting that would not reach it."""
    config.enforce(config.function_rules(find_advantage(config.algorithm), find_loss(config.algorithm)))


def needs_reference(config: AlgorithmConfig) -> bool:
    """Whether a reference model is held. A loss of pairs is given the reference's log-probs."""
    asks = not LOSSES.is_of_pairs(config.loss) and LOSSES.asks_for(config.loss, "reference_logprobs")
    return config.kl.coef > 0 or asks


def needs_critic(config: AlgorithmConfig) -> bool:
    return ADVANTAGES.asks_for(config.advantage, "values")


def compares_groups(advantage: object) -> bool:
    """Whether a group that ties is known to teach nothing. A user's function may do anything with `groups`."""
    return isinstance(advantage, str) and advantage in ADVANTAGES.built_in and ADVANTAGES.asks_for(advantage, "groups")


def users_registered(config: AlgorithmConfig) -> dict[str, Callable[..., Any]]:
    """By setting, the functions whose names mean something in this process alone."""
    return {
        registry.offered.key: registry.functions[choice]
        for registry, choice in [(ADVANTAGES, config.advantage), (LOSSES, config.loss)]
        if choice in registry.functions.keys() - registry.built_in
    }
