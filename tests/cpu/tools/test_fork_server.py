"""A forked command behaves as the same command does in a new interpreter."""

import os
import signal
import subprocess
import sys

import fork_server
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The fork servers need Linux.")


@pytest.mark.parametrize("ending", ["pass", "sys.exit(3)", "1 / 0", "os.kill(os.getpid(), 15)"])
def test_it_has_the_same_input_output_and_status(ending):
    code = f"import os, sys; print(input(), sys.argv, os.getcwd(), os.environ['GIVEN'], __name__, flush=True); {ending}"
    forked, new = (
        subprocess.run([*command, "x"], input=b"typed", env=os.environ | {"GIVEN": "1"}, capture_output=True)
        for command in (fork_server.python(code), [sys.executable, "-c", code])
    )
    assert new.stdout.startswith(b"typed") and (forked.stdout, forked.returncode) == (new.stdout, new.returncode)
    assert forked.stderr.splitlines()[-1:] == new.stderr.splitlines()[-1:]


@pytest.mark.parametrize("number", [signal.SIGTERM, 9])
def test_a_signal_to_its_stand_in_ends_it(number):
    command = fork_server.python("import time; print(flush=True); time.sleep(600)")
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.communicate(timeout=60)[0] == b"" and process.returncode == -number


@pytest.mark.parametrize("server", ["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_a_server_has_imported_all_that_it_lists(server):
    """One that it cannot import would only make the tests slower."""
    loaded = subprocess.check_output(fork_server.python("import sys; print(*sys.modules)", server), text=True).split()
    assert {*fork_server.MODULES["plain"], *fork_server.MODULES[server]} - set(loaded) == set()
