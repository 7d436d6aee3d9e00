"""An advantage or a loss, bound to the arguments that its signature asks for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rlgym.arguments import copy_args
from rltrain.config.schema.algorithm import AlgorithmConfig
from rltrain.errors import InputError, suggest
from rltrain.user_code.function import RaisedError, UserFunction, parameters_of

Target = str | Callable[..., Any]
"""A function, or its place as `file.py:name`."""


@dataclass(frozen=True)
class OfferedArguments:
    """What a run offers to every advantage, or to every loss."""

    key: str
    """The setting that names the function."""
    basic: tuple[str, ...]
    """The inputs that `**kwargs` receives."""
    on_request: tuple[str, ...]
    """The inputs that a function has to name, since some cost a model or a pass."""
    settings: tuple[str, ...]
    """Keys of `algorithm`. A parameter that has a default of its own keeps it, and gets none of these."""

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.basic + self.on_request


class TensorFunction:
    """An advantage or a loss with its settings filled in. Making one refuses a function that could not be called.

    Its attributes are those of a `FunctionSignature`.
    """

    def __init__(
        self,
        target: Target,
        offered: OfferedArguments,
        config: AlgorithmConfig,
        args: Mapping[str, Any],
        built_in: bool,
    ) -> None:
        """`args` are the function's own arguments, such as `algorithm.loss_args`."""
        self.key, self.built_in = offered.key, built_in
        signature = parameters_of(self.key, target, offered.inputs)
        self.parameters, self.required = list(signature.named), signature.required
        self.takes = list(filter(signature.accepts, offered.basic))
        self.takes += [name for name in offered.on_request if name in signature.named]
        self.settings = [name for name in offered.settings if name in self.required and name not in args]
        self._constants = {name: getattr(config, name) for name in self.settings} | dict(args)
        self._function: Any = target
        if not built_in:  # A user's code has a deadline, and its errors point into the user's file.
            arguments = dict.fromkeys([*self.takes, *self.required, *args])
            self._function = UserFunction(self.key, target, arguments, config.timeout_s)
        self._check_arguments(offered, args, signature.takes_all)

    def _check_arguments(self, offered: OfferedArguments, args: Mapping[str, Any], takes_all: bool) -> None:
        own = [name for name in self.parameters if name not in offered.inputs]
        for name in args:
            key = f"{self.key}_args.{name}"
            if name in offered.inputs:
                raise InputError(f'{key}: the run supplies "{name}" itself. Choose another name.')
            if name not in own and not takes_all:
                raise InputError(f'{key}: {self.key} takes no argument "{name}".{suggest(name, own)}')
            if self.built_in and name in offered.settings:
                raise InputError(f"{key}: set algorithm.{name} instead.")
        for name in self.required:
            if name not in self.takes and name not in self._constants:
                raise InputError(
                    f'{self.key}: nothing supplies its argument "{name}".{suggest(name, offered.inputs)} Arguments go '
                    f"by name: {', '.join(offered.inputs + offered.settings)}, and the keys of {self.key}_args."
                )

    def __call__(self, **inputs: Any) -> Any:
        """An input that the run does not have is None, and leaves its parameter at the default."""
        given = copy_args(self._constants)
        for name in self.takes:
            if (value := inputs[name]) is not None:
                # A copy, so that a user who changes it in place changes nothing of the run's.
                given[name] = value if self.built_in or isinstance(value, int | float) else value.clone()
            elif name in self.required:
                raise InputError(f'{self.key}: it asks for "{name}", and no model is loaded that gives them.')
            elif not self.built_in:
                given[name] = self._function.parameters.named[name].default
        if self.built_in:
            return self._function(**given)
        try:
            return self._function(given)
        except RaisedError as error:
            raise InputError(f"{self.key}: {error}") from error.__cause__
