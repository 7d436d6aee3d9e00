"""`rltrain doctor`: checks the install and the machine, and says how to fix what it finds.

It has to work where a library is broken. So this package imports only the standard library at first, and leaves the
rest to a child process.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

from rltrain.errors import InputError, RltrainError, describe
from rltrain.tools.doctor import libraries, machine, packages
from rltrain.tools.doctor.finding import Finding

CHECKS: dict[str, Callable[[], Iterable[Finding]]] = {
    "Python": packages.python,
    "Packages": packages.versions,
    "rlgym": packages.rlgym_clash,
    "Bytecode": packages.bytecode,
    "Libraries": libraries.libraries,
    "Memory": machine.memory,
    "Shared memory": machine.shared_memory,
    "Open files": machine.open_files,
    "Working folder": machine.working_folder,
    "Temporary files": machine.temporary_folder,
    "Model cache": machine.model_cache,
    "Ray settings": machine.ray_settings,
}


def main(arguments: Sequence[str]) -> None:
    if arguments:
        raise InputError("rltrain doctor takes no arguments.")
    levels = []
    for topic, finding in _findings():
        lines = f"{finding.level:8} {topic:18} {finding.text}" + (
            f"\n{'':27} Fix: {finding.fix}" if finding.fix else ""
        )
        encoding = sys.stdout.encoding or "utf-8"
        print(lines.encode(encoding, "backslashreplace").decode(encoding), flush=True)
        levels.append(finding.level)
    if problems := levels.count("problem"):
        raise RltrainError(f"{problems} problem{'s' * (problems > 1)} will break runs. Each has its fix above.")
    print("\nNo problems." + (" A warning matters only to the runs that it names." if "warning" in levels else ""))


def _findings() -> Iterator[tuple[str, Finding]]:
    for topic, check in CHECKS.items():
        try:
            for finding in check():
                yield finding.topic or topic, finding
        except Exception as error:  # One check that cannot run must not hide the others.
            yield topic, Finding("warning", f"Not checked. {describe(error)}")
