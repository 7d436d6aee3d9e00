"""Translates the command line of verl 0.8's `main_ppo`. A key that is left out has verl's default, not ours."""

from collections.abc import Sequence

from rltrain.compat.verl.command import Command
from rltrain.compat.verl.hardware import Machine, translate_hardware
from rltrain.compat.verl.leftovers import settle_leftovers
from rltrain.compat.verl.recipe import translate_recipe

__all__ = ["Command", "Machine", "is_verl", "translate"]


def is_verl(arguments: Sequence[str]) -> bool:
    """verl cannot start without such a key. Any other of its keys, alone, is more likely a slip."""
    return any(argument.lstrip("+~").startswith("actor_rollout_ref.") for argument in arguments)


def translate(arguments: Sequence[str], machine: Machine) -> Command:
    """Raises `InputError` with every key that is refused."""
    command = Command(arguments)
    translate_recipe(command, machine.has_gpus)
    translate_hardware(command, machine)
    settle_leftovers(command)
    command.raise_refusals()
    return command
