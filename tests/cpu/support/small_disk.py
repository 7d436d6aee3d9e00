"""A process that runs rltrain's commands on a small disk of its own, and that file permissions bind even as root.

It is started once, since importing torch is most of a tiny run. Tests reach the disk through /proc.
"""

import json
import os
import subprocess
import sys
import time
import traceback
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

PAGE = os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 4096


class Outcome(NamedTuple):
    status: int
    output: str
    """All that was written to the standard streams, by any thread or child process."""

    @property
    def error(self):
        return self.output.rpartition("error: ")[2].strip()


class SmallDisk:
    def __init__(self, folder, environment):
        (mount := folder / "disk").mkdir()
        self.mount, self._log = mount, folder / "output"
        confine = ["bwrap", "--dev-bind", "/", "/", "--cap-drop", "ALL", "--die-with-parent"]
        confine += ["--size", str(2048 * PAGE), "--tmpfs", mount, "--chdir", mount]
        self._process = subprocess.Popen(
            [*confine, sys.executable, __file__, self._log],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, **environment},
        )
        self.path = Path(f"/proc/{int(self._process.stdout.readline())}/cwd")
        """The disk, seen from outside. Commands run in it, and see it as `mount`."""

    def run(self, *arguments, **environment):
        print(json.dumps([arguments, environment]), file=self._process.stdin, flush=True)
        status, output = self._process.stdout.readline(), self._log.read_text()
        assert status and "Traceback" not in output, output
        return Outcome(int(status), output)

    def train(self, settings, **environment):
        config = self._log.with_name("config.json")
        config.write_text(json.dumps(settings))
        return self.run("train", str(config), **environment)

    def leave(self, pages=None):
        """Fills the disk but for so many pages. None takes the filling away."""
        (filling := self.path / "filling").write_bytes(b"")
        if pages is not None:
            filling.write_bytes(bytes((os.statvfs(self.path).f_bavail - pages) * PAGE))

    def close(self):
        self._process.communicate()


def serve(log):
    from rltrain.cli import main

    sleep = time.sleep
    time.sleep = lambda seconds: sleep(min(seconds, 0.02))  # The Hub's client waits between its tries.

    with os.fdopen(os.dup(1), "w") as replies, open(log, "a") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
        print(os.getpid(), file=replies, flush=True)
        for arguments, environment in map(json.loads, sys.stdin):
            output.truncate(0)
            try:
                with patch.dict(os.environ, environment):
                    status = main(arguments)
            except Exception:
                traceback.print_exc()
                status = 1
            sys.stdout.flush()
            print(status, file=replies, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
