"""The CI runner's GPU lock, with real competing processes. Only nvidia-smi is a stand-in."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="The lock needs flock and POSIX signals.")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux lets a process adopt orphans.")

SCRIPT = Path(__file__).parents[3] / ".ci/gpu_lock.py"
PATIENCE_S = 120
# A job's shell has its name as $0. HOLD keeps its GPUs until the test releases it.
HOLD = 'echo "pid $$ has [$CUDA_VISIBLE_DEVICES]"; until [ -e "$0.release" ]; do sleep 0.02; done'


def until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def stand_in(folder, script):
    folder = Path(folder).resolve()
    folder.mkdir()
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "nvidia-smi").chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


def machine(folder, *uuids):
    """A PATH whose nvidia-smi lists these GPUs."""
    return stand_in(folder, "\n".join(f"echo '{index}, GPU-{uuid}'" for index, uuid in enumerate(uuids)))


class Job:
    def __init__(self, name, flags, command, env):
        self.name = name
        with open(f"{name}.log", "w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-S", SCRIPT, *flags.split(), "--", *command],
                env={**os.environ, **env},
                stdout=log,
                stderr=log,
                start_new_session=True,
                umask=0o077,
            )

    @property
    def log(self):
        return Path(f"{self.name}.log").read_text()

    def says(self, text):
        until(lambda: self.process.poll() is not None or text in self.log)
        assert text in self.log
        return self

    @property
    def gpus(self):
        return self.says("has [").log.partition("has [")[2].partition("]")[0]

    @property
    def pid(self):
        return int(self.says("has [").log.partition("pid ")[2].split()[0])

    @property
    def status(self):
        return self.process.wait(PATIENCE_S)

    def release(self):
        Path(f"{self.name}.release").touch()
        return self.status


@pytest.fixture
def start(tmp_path, monkeypatch):
    """`start(flags, script, **env)` is a job on a machine with four GPUs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", machine("bin", *"abcd"))
    monkeypatch.setenv("GPU_LOCK_DIR", str(tmp_path / "locks"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    hangup, jobs = signal.signal(signal.SIGHUP, signal.SIG_DFL), []  # The tests themselves may be under nohup.

    def start(flags, script=HOLD, command=None, **env):
        name = f"job{len(jobs)}"
        jobs.append(Job(name, flags, command or ["sh", "-c", script, name], env))
        return jobs[-1]

    yield start
    signal.signal(signal.SIGHUP, hangup)
    for job in jobs:
        job.process.kill()
        job.release()


def test_competing_jobs_all_finish_and_no_gpu_is_ever_held_twice(start):
    script = 'echo "+ $CUDA_VISIBLE_DEVICES" >> record; sleep 0.05; echo "- $CUDA_VISIBLE_DEVICES" >> record'
    gate, counts = start("--gpus 4").says("has ["), [1, 2, 4, 1, 3, 2, 1, 3, 1, 2, 4, 1]
    orders = ["0,1,2,3", "3,2,1,0", "2,0,3,1"]
    jobs = [start(f"--gpus {count} --devices {orders[i % 3]}", script) for i, count in enumerate(counts)]
    for job in jobs:
        job.says("waiting")
    assert gate.release() == 0 and [job.status for job in jobs] == [0] * len(jobs)
    in_use, sizes = set(), []
    for sign, names in map(str.split, Path("record").read_text().splitlines()):
        gpus = set(names.split(","))
        if sign == "+":
            assert not gpus & in_use
            sizes.append(len(gpus))
        in_use ^= gpus
    assert sorted(sizes) == sorted(counts) and not in_use


def test_jobs_that_fit_run_side_by_side_without_waiting(start):
    jobs = [start(f"--gpus {count} --wait 0") for count in (1, 2, 1)]
    assert sorted(gpu for job in jobs for gpu in job.gpus.split(",")) == list("0123")


def test_small_jobs_do_not_overtake_a_large_one_but_may_use_gpus_that_it_cannot(start):
    first = start("--gpus 1").says("has [0]")
    large = start("--gpus 3 --devices 0,1,2", GITHUB_JOB="large").says("waiting")
    assert start("--gpus 1 --wait 0").gpus == "3"
    small = start("--gpus 1").says("behind sh large").says("which wants 3")
    first.release()
    assert large.gpus == "0,1,2" and "has [" not in small.says("0,1,2 held by sh large").log
    large.release()
    assert small.gpus == "0"


def test_the_deadline_ends_the_wait_and_names_the_holder_without_its_arguments(start):
    start("--gpus 3", f"{HOLD} # secret", GITHUB_JOB="megatron", GITHUB_RUN_ID="77").says("has [")
    began = time.monotonic()
    late = start("--gpus 2 --wait 0.3")
    assert late.status == 75 and time.monotonic() - began >= 0.3
    waiting, gave_up = late.log.splitlines()
    assert "for 2 of GPUs 0,1,2,3" in waiting and "secret" not in late.log
    assert "gave up after 0.3 s" in gave_up and "0,1,2 held by sh megatron 77" in gave_up
    assert start("--gpus 1 --wait 0").gpus == "3"


@pytest.mark.parametrize(("name", "status"), [("SIGKILL", -9), ("SIGTERM", 143), ("SIGINT", 130), ("SIGHUP", 129)])
def test_a_signalled_waiter_leaves_the_queue_and_never_runs(start, name, status):
    start("--gpus 1").says("has [")
    large = start("--gpus 4").says("waiting")
    small = start("--gpus 1").says("behind")
    large.process.send_signal(getattr(signal, name))
    assert large.status == status and small.gpus == "1"
    assert "has [" not in large.log and "Traceback" not in large.log


@pytest.mark.parametrize(
    "victim", ["front", "front's group", "command", pytest.param("front and keeper", marks=linux_only)]
)
def test_a_killed_holder_frees_its_gpus_and_its_command_is_gone_by_then(start, victim):
    first = start("--gpus 4 --grace 0", f"trap '' TERM; {HOLD}")
    front, command = first.process.pid, first.pid
    second = start("--gpus 4").says("waiting")
    keeper = psutil.Process(command).ppid()
    pids = {"front": [front], "front's group": [-front], "command": [command], "front and keeper": [keeper, front]}
    for pid in pids[victim]:
        os.kill(pid, signal.SIGKILL)
    assert second.gpus == "0,1,2,3" and first.status in (137, -9)
    if victim == "front and keeper":  # A dying process closes its files a moment before it counts as dead.
        until(lambda: not is_running(command))
    assert not is_running(command)


def test_gpus_stay_taken_while_a_killed_holders_command_winds_down(start):
    """The command closes the descriptors that it inherited, as some launchers do."""
    launcher = "import os, sys; os.closerange(3, 256); os.execvp('sh', ['sh', '-c', *sys.argv[1:]])"
    script = f"trap 'touch asked' TERM; {HOLD}"
    first = start("--gpus 4 --grace 1000", command=[sys.executable, "-Sc", launcher, script, "job0"]).says("has [")
    first.process.kill()
    until(Path("asked").exists)
    assert start("--gpus 1 --wait 0").status == 75 and is_running(first.pid)
    first.release()
    assert start("--gpus 4").gpus == "0,1,2,3"


@linux_only
@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_background_processes_and_daemons_are_ended_before_the_gpus_come_free(start, ending):
    Path("stray").write_text('trap "" TERM; echo $$ >> strays; exec sleep 300')
    first = start("--gpus 4 --grace 0.1", f"touch strays; sh stray & (setsid sh stray &); {HOLD}; exit 3").says("has [")
    until(lambda: len(Path("strays").read_text().split()) == 2)
    strays = [psutil.Process(int(pid)) for pid in Path("strays").read_text().split()]
    try:
        second = start("--gpus 4").says("waiting")
        if ending == "kill":
            os.killpg(first.process.pid, signal.SIGKILL)
        else:
            assert first.release() == 3
        assert second.gpus == "0,1,2,3" and not any(stray.is_running() for stray in strays)
    finally:
        for stray in strays:
            with contextlib.suppress(psutil.NoSuchProcess):
                stray.kill()


def test_each_signal_reaches_the_command_once_and_the_command_decides_the_status(start):
    names = ["HUP", "INT", "USR1", "USR2", "QUIT", "TERM"]
    traps = "".join(f"trap 'echo got {name}' {name}; " for name in names)
    job = start("--gpus 1", f"ulimit -c 0; {traps}{HOLD}; exit 7").says("has [")
    for name in names:
        os.killpg(job.process.pid, getattr(signal, f"SIG{name}"))  # As a terminal sends it.
        job.says(f"got {name}")
    assert job.release() == 7
    assert [line[4:] for line in job.log.splitlines() if line.startswith("got ")] == names


def test_a_command_that_dies_of_a_passed_signal_gives_128_plus_its_number(start):
    job = start("--gpus 1").says("has [")
    job.process.terminate()
    assert job.status == 143


def test_the_command_keeps_its_arguments_and_umask(start):
    job = start("--gpus 2", command=["sh", "-c", 'echo "$@" $(umask) $CUDA_DEVICE_ORDER', "sh", "--", "--gpus", "-h"])
    assert job.status == 0 and job.log.endswith("-- --gpus -h 0077 PCI_BUS_ID\n")


@pytest.mark.parametrize(("program", "status"), [("no-such-program", 127), ("./plain", 126)])
def test_a_command_that_cannot_run_is_refused_without_waiting(start, program, status):
    Path("plain").touch()
    start("--gpus 4").says("has [")
    job = start("--gpus 1", command=[program])
    assert job.status == status and program in job.log and "waiting" not in job.log


def test_a_script_whose_interpreter_is_missing_gives_127_and_frees_the_gpus(start):
    Path("script").write_text("#!/no/such/interpreter\n")
    Path("script").chmod(0o755)
    assert start("--gpus 4", command=["./script"]).says("cannot run ./script").status == 127
    assert start("--gpus 4 --wait 0").gpus == "0,1,2,3"


def test_the_flag_outranks_the_variable_which_outranks_nvidia_smi(start):
    assert start("--gpus 1 --devices 2", CUDA_VISIBLE_DEVICES="3").gpus == "2"
    assert start("--gpus 1", CUDA_VISIBLE_DEVICES="3").gpus == "3"
    assert start("--gpus 2").gpus == "0,1"
    assert start("--gpus 1 --wait 0 --dir elsewhere").gpus == "0"


def test_a_gpu_is_one_gpu_under_every_containers_name_for_it(start):
    assert start("--gpus 1", PATH=machine("container", "c", "d")).gpus == "0"
    assert start("--gpus 1 --devices GPU-c,GPU-a").gpus == "GPU-a"
    assert start("--gpus 2").gpus == "1,3"


def test_without_nvidia_smi_the_gpus_must_be_named(start, tmp_path):
    command = [shutil.which("sh"), "-c", 'echo "has [$CUDA_VISIBLE_DEVICES]"']
    assert start("--gpus 1", command=command, PATH=str(tmp_path)).says("--devices").status == 2
    assert start("--gpus 2 --devices 5,7", command=command, PATH=str(tmp_path)).gpus == "5,7"


def test_other_users_can_lock_what_a_job_creates(start):
    assert start("--gpus 4", "true").status == 0
    assert Path("locks").stat().st_mode & 0o777 == 0o777
    assert {file.stat().st_mode & 0o777 for file in Path("locks").iterdir()} == {0o666}


@pytest.mark.parametrize(
    ("flags", "env", "message"),
    [
        ("--gpus 5", {}, "--gpus is 5, but nvidia-smi lists 4"),
        ("--gpus 2 --devices 1,1,GPU-b", {}, "--gpus is 2, but --devices lists 1"),
        ("--gpus 1", {"CUDA_VISIBLE_DEVICES": ""}, "CUDA_VISIBLE_DEVICES lists 0"),
        ("--gpus 1", {"CUDA_VISIBLE_DEVICES": "-1"}, "neither an index nor a UUID"),
        ("--gpus 1 --devices 0,4", {}, "lists 4, but nvidia-smi shows no such"),
        ("--gpus 0", {}, "at least 1"),
        ("--gpus 1 --wait nan", {}, "at least 0"),
        ("--gpus 1 --dir bin/nvidia-smi", {}, "cannot use the lock folder"),
    ],
)
def test_what_can_never_work_is_refused(start, flags, env, message):
    job = start(flags, **env)
    assert job.status == 2 and message in job.log and "Traceback" not in job.log


def test_a_broken_driver_is_reported_in_nvidia_smis_words(start):
    job = start("--gpus 1 --devices 0", PATH=stand_in("broken", "echo Driver/library version mismatch; exit 18"))
    assert job.status == 2 and "nvidia-smi failed: Driver/library version mismatch" in job.log
