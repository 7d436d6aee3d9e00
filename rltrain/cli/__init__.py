"""The command line: it parses, calls and prints, and turns errors into messages. Nothing imports it."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

import rltrain
from rltrain.errors import InputError, RltrainError, suggest
from rltrain.redaction import redact

_USAGE = """\
usage: rltrain train [CONFIG.yaml] [key=value ...]    also: python -m rltrain.main_ppo ...; takes verl's keys too
       rltrain audit [CONFIG.yaml] [key=value ...]    tries the reward before training; [--rows N] [--no-sample]
       rltrain rehearse CONFIG.yaml [key=value ...]   tries a GPU recipe on the CPU; plans its memory for --gpu-gib N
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
  rltrain train kind=sft model.path=Qwen/Qwen2.5-0.5B-Instruct data.train=chats.jsonl data.test=held_out.jsonl
  rltrain train env.id=gymnasium:CartPole-v1

exit status: 0 finished, 1 stopped by a check, 2 bad input, 129, 130 or 143 interrupted, 138 out of time"""
_COMMANDS = {
    **dict.fromkeys(["train", "audit", "rehearse"], "train"),
    "eval": "eval",
    **dict.fromkeys(["export", "report", "doctor", "prepare", "video"], "tools"),
}
"""The module of this package that has a function of the command's name."""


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
        case [command, *rest] if command in _COMMANDS:
            getattr(import_module(f"rltrain.cli.{_COMMANDS[command]}"), command)(rest)
        case ["settings"] | ["settings", "control"]:
            from rltrain.tools import settings

            print(settings.render_control() if "control" in arguments else settings.render())
        case _:
            hint = suggest(arguments[0], {"settings", *_COMMANDS} - {arguments[0]})
            raise InputError(f'"{" ".join(arguments)}" is not a command.{hint} See rltrain --help.')
