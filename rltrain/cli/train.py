"""`rltrain train`, `rltrain audit` and `rltrain rehearse`, which take a run's settings, or verl's."""

import os
from argparse import BooleanOptionalAction
from collections.abc import Sequence

from rltrain.cli.arguments import Parser, import_from_here
from rltrain.compat.verl import Machine, is_verl, translate
from rltrain.config.load import AnyConfig, load_config
from rltrain.errors import InputError, RunStoppedError
from rltrain.runs.signals import unwinding_on_sigterm

_LARGEST_GPU_GIB = 4096


def train(arguments: Sequence[str]) -> None:
    if config := _load(arguments or ["preset=quickstart"], for_gpus=False):
        from rltrain.launch.train import run

        run(config)


def audit(arguments: Sequence[str]) -> None:
    parser = Parser("rltrain audit [CONFIG.yaml] [--rows N] [--sample | --no-sample] [key=value ...]")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--sample", action=BooleanOptionalAction)
    given, arguments = parser.parse_known_args(arguments)
    from rltrain.tools.audit.audit import audit

    import_from_here()
    source: AnyConfig | str | None
    if is_verl(arguments):
        source, overrides = _load(arguments, for_gpus=True), list[str]()
        if source is None:
            return
    else:
        source, overrides = _file_and_overrides(arguments or ["preset=quickstart"])
    with unwinding_on_sigterm():
        report = audit(source, overrides, rows=given.rows, sample=given.sample)
    if not report.passed:
        raise RunStoppedError(report.verdict)
    print(report.verdict)


def rehearse(arguments: Sequence[str]) -> None:
    usage = "rltrain rehearse CONFIG.yaml [--gpu-gib N] [key=value ...]"
    parser = Parser(usage)
    parser.add_argument("--gpu-gib", type=float)
    given, arguments = parser.parse_known_args(arguments)
    if given.gpu_gib is not None and not 1 <= given.gpu_gib <= _LARGEST_GPU_GIB:
        raise InputError(f"--gpu-gib is one GPU's memory in GiB, such as 80, and not {given.gpu_gib:g}.")
    if not arguments:
        raise InputError(f"rehearse needs a config: {usage}")
    if config := _load(arguments, for_gpus=True):
        if config.kind == "control":
            raise InputError("rehearse is for language models. Try a control run with trainer.total_env_steps=1.")
        from rltrain.tools.rehearsal.rehearse import rehearse

        rehearse(config, given.gpu_gib)


def _load(arguments: Sequence[str], for_gpus: bool) -> AnyConfig | None:
    """None if the command only asks to see it. `for_gpus` translates verl's keys as if this machine had them."""
    import_from_here()
    if is_verl(arguments):
        command = translate(arguments, _machine(for_gpus))
        config = load_config(command.settings, command.overrides)
        print(command.describe(config.model_dump(mode="json", exclude_defaults=True)), flush=True)
        return None if command.only_prints else config
    return load_config(*_file_and_overrides(arguments))


def _file_and_overrides(arguments: Sequence[str]) -> tuple[str | None, list[str]]:
    if flag := next((argument for argument in arguments if argument.startswith("-")), None):
        raise InputError(f"{flag}: settings are written key=value, without dashes. See --help.")
    has_file = "=" not in arguments[0] or os.path.isfile(arguments[0])
    return (arguments[0], [*arguments[1:]]) if has_file else (None, [*arguments])


def _machine(for_gpus: bool) -> Machine:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if for_gpus or os.environ.get("RAY_ADDRESS"):  # A cluster's head often has no GPU of its own.
        return Machine(True, cores)
    import torch

    return Machine(torch.cuda.device_count() > 0, cores)
