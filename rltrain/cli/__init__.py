"""Parses the command line, calls a command, and turns its errors into messages."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

import rltrain
from rltrain.errors import InputError, RltrainError, suggest
from rltrain.redaction import redact

if TYPE_CHECKING:
    from rltrain.config.load import AnyConfig

_USAGE = """\
usage: rltrain train [CONFIG.yaml] [key=value ...]    also: python -m rltrain.main_ppo ...; takes verl's keys too
       rltrain rehearse CONFIG.yaml [key=value ...]   tries a GPU recipe on the CPU, and estimates its memory
       rltrain report RUN... [--step N] [--to FILE]   writes one HTML page: curves, warnings and rollouts
       rltrain eval MODEL [key=value ...] [--to FILE] scores a model, a run or a checkpoint
       rltrain export SOURCE --to DIR [--merge]       writes a checkpoint as a model or an adapter
       rltrain doctor                                 checks the install, the devices and the versions
       rltrain prepare NAME [--to DIR] [--from SRC]   writes gsm8k or geo3k as parquet files
       rltrain video RUN [--to FILE] [--seed N]       films an episode of a control run's policy
       rltrain settings [control]                     lists every key
       rltrain --version

With no arguments, `train` runs the quick start, which takes a few minutes on a laptop.

examples:
  rltrain train preset=quickstart seed=1
  rltrain train model.path=Qwen/Qwen2.5-0.5B-Instruct data.train=train.jsonl env.id=gsm8k
  rltrain train my.yaml reward.function=reward.py:score model.lora.rank=16 run.dir=runs/mine
  rltrain train env.id=gymnasium:CartPole-v1

exit status: 0 finished, 1 stopped by a check, 2 bad input, 129, 130 or 143 interrupted, 138 out of time"""
_COMMANDS = {name: name for name in ("eval", "export", "doctor", "prepare", "video")} | {"report": "report.command"}
"""Each has a module in `rltrain.tools`, whose `main` takes the arguments."""


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        _dispatch(arguments)
    except RltrainError as error:
        _say(f"error: {error}" if error.exit_status < 128 else str(error))
        return error.exit_status
    except KeyboardInterrupt as interrupt:
        _say(" ".join(["Interrupted.", *getattr(interrupt, "__notes__", ())]))
        return 130
    return 0


def _say(message: str) -> None:
    with suppress(OSError):  # After SIGHUP, the terminal is gone.
        print(redact(message), file=sys.stderr)


def _dispatch(arguments: Sequence[str]) -> None:
    match arguments:
        case _ if not arguments or "-h" in arguments or "--help" in arguments:
            print(_USAGE)
        case _ if "--version" in arguments:
            print(f"rltrain {rltrain.__version__}")
        case ["train", *rest]:
            if config := _load(rest or ["preset=quickstart"]):
                from rltrain.launch.train import run

                run(config)
        case ["rehearse"]:
            raise InputError("rehearse needs a config: rltrain rehearse CONFIG.yaml [key=value ...]")
        case ["rehearse", *rest]:
            if not (config := _load(rest, for_gpus=True)):
                return
            if config.kind == "control":
                raise InputError("rehearse is for language models. Try a control run with trainer.total_env_steps=1.")
            from rltrain.tools.rehearsal.rehearse import rehearse

            rehearse(config)
        case [command, *rest] if command in _COMMANDS:
            import_module(f"rltrain.tools.{_COMMANDS[command]}").main(rest)
        case ["settings"] | ["settings", "control"]:
            from rltrain.tools import settings

            print(settings.render_control() if "control" in arguments else settings.render())
        case _:
            hint = suggest(arguments[0], {"train", "rehearse", "settings", *_COMMANDS} - {arguments[0]})
            raise InputError(f'"{" ".join(arguments)}" is not a command.{hint} See rltrain --help.')


def _load(arguments: Sequence[str], for_gpus: bool = False) -> "AnyConfig | None":
    """None if the command only asks to see it."""
    from rltrain.cli import verl
    from rltrain.compat.verl import is_verl
    from rltrain.config.load import load_config
    from rltrain.tools.arguments import import_from_here

    import_from_here()
    if is_verl(arguments):
        return verl.load(arguments, for_gpus)
    if flag := next((argument for argument in arguments if argument.startswith("-")), None):
        raise InputError(f"{flag}: settings are written key=value, without dashes. See --help.")
    has_file = "=" not in arguments[0] or os.path.isfile(arguments[0])
    return load_config(arguments[0], arguments[1:]) if has_file else load_config(None, arguments)
