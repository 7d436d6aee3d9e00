"""`rltrain doctor`: checks the install and the machine, and says how to fix what it finds.

It has to work where a library is broken. So this package imports only the standard library at first, and leaves the
rest to a child process.
"""

from collections.abc import Callable, Iterable, Iterator

from rltrain.errors import describe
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


def diagnose() -> Iterator[Finding]:
    """Runs every check."""
    for topic, check in CHECKS.items():
        try:
            for finding in check():
                yield finding._replace(topic=finding.topic or topic)
        except Exception as error:  # One check that cannot run must not hide the others.
            yield Finding("warning", f"Not checked. {describe(error)}", topic=topic)
