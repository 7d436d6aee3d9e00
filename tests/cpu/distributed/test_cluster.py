"""The whole stack in new processes, as a user starts it: Ray, sharded workers and engines."""

import ipaddress
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from unittest.mock import patch

import cloudpickle
import fork_server
import psutil
import pytest
import tiny
from parity import EXACT, assert_same_training, save_rollouts

import rltrain
from rltrain import InputError
from rltrain.config.keys import flatten
from rltrain.config.schema.rollout import EngineGroupConfig
from rltrain.distributed import ray_runtime
from rltrain.distributed.layout import ProcessLayout, assign_devices
from rltrain.rpc.server import RpcServer
from rltrain.runs import rollout_files

pytestmark = [pytest.mark.ray, pytest.mark.vllm]


class Command:
    """`python -m rltrain.main_ppo`, and every process that it has been seen to start."""

    def __init__(self, folder, settings):
        self.folder, self.log, self.family, self.hosts = folder / "run", folder / "output", set(), set()
        (folder / "config.yaml").write_text(json.dumps({**settings, "run.dir": str(self.folder)}))
        with self.log.open("w") as log:
            # With an option, the driver itself is never forked: the tests kill it, and see what it leaves.
            arguments = [sys.executable, "-P", "-m", "rltrain.main_ppo", folder / "config.yaml"]
            self.process = psutil.Popen(arguments, stdout=log, stderr=subprocess.STDOUT, start_new_session=True)

    def until(self, condition):
        deadline, polls = time.monotonic() + 500, itertools.count()
        while not condition():
            assert self.process.poll() is None or condition(), self.log.read_text()
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.1)
            if next(polls) % 10 == 0:
                self._note_family()
        self._note_family()

    def _note_family(self):
        with suppress(psutil.Error):
            self.family |= set(self.process.children(recursive=True))
        self.family |= fork_server.forked(self.folder.parent)

    def finish(self):
        self.until(lambda: self.process.poll() is not None)
        return self.process.returncode

    def note_addresses(self):
        for process in {self.process} | self.family:
            with suppress(psutil.Error):
                self.hosts |= {end.ip for c in process.net_connections() for end in (c.laddr, c.raddr) if end}

    def find(self, text):
        return [process for process in self.survivors() if text in " ".join(process.cmdline())]

    def survivors(self):
        return [process for process in self.family if running(process)]

    def assert_nothing_is_left(self, within_s):
        deadline = time.monotonic() + within_s
        while self.survivors() and time.monotonic() < deadline:
            time.sleep(0.1)
        assert len(self.family) > 5 and [process.cmdline() for process in self.survivors()] == []


def running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture
def command(base, tmp_path):
    started = []
    yield lambda **settings: started.append(Command(tmp_path, base | flatten(settings))) or started[-1]
    for process in {process for made in started for process in (made.process, *made.family)}:
        with suppress(psutil.Error):
            process.kill()


@pytest.fixture
def task(tmp_path):
    """No constant answer solves it."""
    rows = [{"prompt": letter * 3, "answer": digit} for letter, digit in zip("abcd", "3917", strict=True)]
    data = tiny.write_jsonl(tmp_path / "digits.jsonl", rows)
    return {
        "data.train": data,
        "reward.function": f"{tiny.REWARDS}:first_character",
        "eval.datasets": [{"name": "all", "path": data}],
        "rollout": {"engine": "vllm", "prompts_per_step": 4, "group_size": 24, "max_new_tokens": 1},
        "trainer": {"workers": 2, "steps": 35},
        "optim.lr": 3e-3,
    }


def assert_learnt(folder):
    before, *steps = tiny.read_metrics(folder)
    assert before["eval/all/reward"] <= 0.25 and steps[0]["reward/mean"] < 0.15
    assert steps[-1]["eval/all/reward"] == 1 and sum(row["reward/mean"] for row in steps[-5:]) / 5 > 0.8
    assert max(max(row["logprob_gap"], row["probe_gap"]) for row in steps) < 1e-4


@pytest.mark.cold
def test_lora_learns_with_vllm_and_two_workers_on_a_private_ray_that_keeps_to_loopback(command, task):
    # A frozen random head cannot make a token certain at temperature 1.
    run = command(**task | {"model.lora.rank": 8, "rollout.temperature": 0.4})
    run.until(lambda: "step  3/" in run.log.read_text())
    run.note_addresses()
    assert not run.find("dashboard.py")  # It is what would ask cloud metadata addresses.
    assert run.finish() == 0, run.log.read_text()
    assert_learnt(run.folder)
    addresses = [ipaddress.ip_address(host) for host in run.hosts]
    assert addresses and all((getattr(address, "ipv4_mapped", None) or address).is_loopback for address in addresses)
    run.assert_nothing_is_left(within_s=1)


@pytest.mark.cold
@pytest.mark.megatron
def test_a_worker_that_imports_megatron_itself_trains_as_fsdp_does_and_the_driver_loads_none_of_it(models, tmp_path):
    settings = {**EXACT, "model.path": models(), "rollout.load": save_rollouts(tmp_path), "run.save_every": 1}
    runs = [rltrain.train({**settings, "trainer.backend": name, "run.dir": name}) for name in ("megatron", "fsdp")]
    assert_same_training(*runs)
    assert "megatron.core" not in sys.modules


@pytest.fixture
def two_nodes():
    with (
        ray_runtime._imported(on_loopback=True) as ray,
        patch("ray._private.node.Node.start_api_server"),
        patch("ray._private.utils.get_dashboard_dependency_error", ImportError),
    ):
        from ray.cluster_utils import Cluster

        nodes = Cluster()
        try:
            for cpus in (2, 1):
                nodes.add_node(num_cpus=cpus, num_gpus=0, include_dashboard=False)
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()


def test_all_weights_learn_across_two_nodes_with_two_engine_groups(command, task, two_nodes):
    groups = [{"name": "wide", "tp": 2}, {"name": "narrow", "vllm": {"max_num_seqs": 64}}]
    settings = {"cluster.address": two_nodes.address, "rollout.engine_groups": groups, "rollout.transport": "cpu"}
    run = command(**task, **settings, **{"rollout.temperature": 0.6, "trainer.steps": 18})
    assert run.finish() == 0, run.log.read_text()
    assert "on 2 nodes of the Ray cluster" in run.log.read_text() and "wide/0, narrow/0" in run.log.read_text()
    assert_learnt(run.folder)


def test_each_process_is_shown_its_own_gpus(tmp_path, monkeypatch):
    """Ray hands out GPU numbers without touching a GPU, so this much runs anywhere."""
    from rltrain.distributed.placement import Placement, free_devices

    class Reporter(RpcServer):
        async def gpus(self):
            return os.environ["CUDA_VISIBLE_DEVICES"]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    engines = {"a/0": EngineGroupConfig(name="a", tp=2), "b/0": EngineGroupConfig(name="b", frozen=True)}
    with ray_runtime.private(cpus=1, gpus=3):
        plan = assign_devices(ProcessLayout(2, engines, shares=True), free_devices("GPU", 3), "GPU", "here")
        with pytest.raises(InputError, match=r"run\.dir: node 127\.0\.0\.1 cannot see"):
            Placement(plan, "GPU", tmp_path / "elsewhere", 60)
        placement = Placement(plan, "GPU", tmp_path, 60)
        clients = [placement.start_engine(name, cloudpickle.dumps(Reporter), None) for name in engines]
        shared, own = (client.call("gpus").result(60).split(",") for client in clients)
        workers = [placement.run_on(range(i, i + 1), os.getenv, "CUDA_VISIBLE_DEVICES")[0] for i in plan.workers]
    assert shared == workers and sorted(shared + own) == ["4", "5", "6"]


def test_killing_an_engine_a_worker_or_the_driver_loses_no_prompt_and_trains_none_twice(command, tmp_path):
    """Rows 0 to 7, a step each, with four in flight. Each kill comes while a reward is held back."""
    rows = [{"prompt": f"{i}?", "level": i} for i in range(9)]
    settings = {
        "data": {"train": tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "shuffle": False},
        "reward": {"function": f"{tiny.REWARDS}:held_back", "args": {"folder": str(tmp_path)}, "timeout_s": 500},
        "rollout": {"prompts_per_step": 1, "group_size": 3, "max_staleness": 3, "save": True},
        "reward.workers": 4,
        "trainer.steps": 8,
        "run.save_every": 2,
    }
    for row in (2, 5):
        (tmp_path / f"hold_{row}").touch()

    def release(row):
        (tmp_path / f"hold_{row}").unlink()

    first = command(**settings, **{"trainer.workers": 2})
    first.until(lambda: (first.folder / "checkpoints/step_2").exists())
    first.find("rltrain-engine")[0].kill()
    first.until(lambda: "Restarting it" in first.log.read_text())
    release(2)
    first.until(lambda: "step 5/8" in first.log.read_text())
    os.kill(first.find("ray::WorkerActor")[-1].pid, signal.SIGKILL)
    release(5)
    assert first.finish() == 1
    message = first.log.read_text().splitlines()[-1]
    assert message.startswith("error: Worker ") and "its process died" in message and "step_4" in message
    first.assert_nothing_is_left(within_s=1)

    (tmp_path / "hold_7").touch()
    second = command(**settings)
    second.until(lambda: "step 7/8" in second.log.read_text())
    second.process.kill()
    second.assert_nothing_is_left(within_s=20)

    (tmp_path / "hold_8").touch()
    release(7)
    third = command(**{**settings, "trainer.steps": 9, "run.save_every": 0})
    third.until(lambda: "step 8/9" in third.log.read_text())
    os.killpg(third.process.pid, signal.SIGTERM)
    assert third.finish() == 143 and "Resuming from step 6" in third.log.read_text()
    trained = [rollout_files.read(third.folder / f"rollouts/step_{step}.parquet") for step in range(1, 9)]
    assert [[trajectory.row for trajectory in batch] for batch in trained] == [[row] * 3 for row in range(8)]
    assert [row["step"] for row in tiny.read_metrics(third.folder)] == list(range(1, 9))
    moments = tiny.load_file(third.folder / "checkpoints/step_8/policy/optimizer.safetensors")
    assert moments["model.norm.weight/step"] == 8
