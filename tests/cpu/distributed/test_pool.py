"""A pool of real torch servers. Most run in threads of this process."""

import asyncio
import itertools
import pickle
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import tiny
import torch
from routing_oracle import biased, own_experts
from torch_engine import requests
from weighted_loss import Weighted

from rltrain import InputError, RunStoppedError
from rltrain.backends.colocated import Colocated
from rltrain.config.schema.model import ModelConfig
from rltrain.engines.pool import EnginePool
from rltrain.engines.server import ServerSpec
from rltrain.engines.torch_server import TorchServer
from rltrain.errors import LostError, RltrainError
from rltrain.rpc.client import RpcClient
from rltrain.truncation import Truncation
from rltrain.types import Request, Sampling, Trajectory
from rltrain.weight_sync.buckets import BUCKET_BYTES
from rltrain.weight_sync.sync import WeightSync
from rltrain.weight_sync.transfer import PoolTransfer

PROBE = Request([6 + i % 20 for i in range(40)], Sampling(8), -1, 0)
LONG = Sampling(150)
LOADING = threading.Lock()  # transformers patches its classes while it loads, and two threads would leave them patched.


class ThreadLink(RpcClient):
    def __init__(self, spec, log):
        self.server, self.log, self.frozen, self.open_calls = TorchServer(spec), log, False, []
        self.loop, self.ended = asyncio.new_event_loop(), asyncio.Event()
        threading.Thread(target=self.run, daemon=True).start()

    def run(self):
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self.ended.wait())

    def exchange(self, message):
        self.open_calls.append(future := Future())
        future.set_running_or_notify_cancel()
        if self.frozen == "dead":
            future.set_exception(LostError("its process was killed"))
        elif not self.frozen:
            asyncio.run_coroutine_threadsafe(self.answer(future, *pickle.loads(message)), self.loop)
        return future

    async def answer(self, future, method, arguments):
        self.log.append(method)
        try:
            with LOADING if method == "start" else nullcontext():
                reply = None, await getattr(self.server, method)(*arguments)
        except RltrainError as error:
            reply = error, None
        except Exception as error:
            reply = LostError(repr(error)), None
        if not self.frozen:
            future.set_result(pickle.dumps(reply))

    def close(self):
        if self.frozen != "dead":
            self.frozen = "dead"
            self.loop.call_soon_threadsafe(self.ended.set)
            for future in self.open_calls:
                if not future.done():
                    future.set_exception(LostError("its process was killed"))

    @property
    def sampled(self):
        return sum(len(job.token_ids) for job in list(self.server._engine._results))


class Rig:
    def __init__(self, path, count=2, timeout_s=60, restarts=3, trained=True, shares=False, **spec):
        self.links, self.log, self.backend = [], [], tiny.make_backend(path)
        self.spec = ServerSpec("torch", ModelConfig(path=path), "cpu", "float32", 512, **spec)
        rest = partial(self.log.append, "rest") if shares else None
        self.pool = EnginePool({f"main/{i}": self.launch for i in range(count)}, timeout_s, restarts, trained, rest)
        transfer = PoolTransfer(self.backend.send_weights, self.pool) if trained else None
        self.weight_sync = WeightSync(transfer, PROBE, adapter=False)
        self.pool.launch()
        self.weight_sync.sync(0)
        self.pool.await_launch()

    def launch(self):
        self.links.append(ThreadLink(self.spec, self.log))
        return self.links[-1]

    def update(self, version):
        tiny.step(self.backend, tiny.make_trajectories(version), Weighted(), 0.01)
        self.weight_sync.sync(version)

    def sample(self, batch, meanwhile=lambda: None):
        """As the trainer does: it mends the pool while it waits."""

        async def together():
            return await asyncio.gather(*map(self.pool.generate, batch))

        with ThreadPoolExecutor(1) as thread:
            result = thread.submit(asyncio.run, asyncio.wait_for(together(), 60))
            meanwhile()
            while not result.done():
                self.weight_sync.mend()
                time.sleep(0.01)
            answers = zip(batch, result.result(), strict=True)
            return [Trajectory([a.segment(r.token_ids)], 0.0, a.stop_reason, r.group, 0) for r, a in answers]

    def once_under_way(self, act):
        while not (hasattr(self.links[0].server, "_engine") and self.links[0].sampled):
            time.sleep(0.002)
        act()

    def assert_sampled_by_the_backend(self, trajectories):
        for trajectory, scores in zip(trajectories, self.backend.score(trajectories), strict=True):
            assert trajectory.sampled_logprobs == pytest.approx(scores[: trajectory.sampled_count].tolist(), abs=1e-4)

    def close(self):
        self.pool.close()


@pytest.fixture
def rig(models):
    rigs = []
    yield lambda **settings: rigs.append(Rig(models(), **settings)) or rigs[-1]
    for made in rigs:
        made.close()


def test_groups_are_spread_over_the_servers_and_each_stays_whole(rig):
    made, seen = rig(), [[], []]
    for link, groups in zip(made.links, seen, strict=True):
        real = link.server.generate
        link.server.generate = lambda request, real=real, groups=groups: groups.append(request.group) or real(request)
    made.update(1)
    made.assert_sampled_by_the_backend(made.sample(requests(Sampling(20), prompts=[[3, i] for i in range(6, 12)])))
    first, second = ({group for group in groups if group >= 0} for groups in seen)
    assert len(first) == len(second) == 3 and not first & second


@pytest.mark.parametrize("bucket_bytes", [1, 5000])
def test_weights_arrive_whatever_the_size_of_a_bucket(rig, monkeypatch, bucket_bytes):
    made = rig()
    tiny.step(made.backend, tiny.make_trajectories(0), Weighted(), 0.01)
    made.log.clear()
    monkeypatch.setitem(BUCKET_BYTES, "cpu", bucket_bytes)
    made.weight_sync.sync(1)
    assert made.log.count("receive") > 20
    made.assert_sampled_by_the_backend(made.sample(requests(Sampling(4))))


@pytest.mark.parametrize("family", ["glm4", "moonlight", "mimo"])
def test_other_families_take_updates(models, family):
    with closing(Rig(models(family), count=1)) as made:
        made.update(1)
        made.assert_sampled_by_the_backend(made.sample(requests(Sampling(4), samples=1)))


def test_an_answer_that_a_sync_interrupts_goes_on_to_its_limit_under_the_new_weights(rig):
    made, nucleus = rig(count=1), replace(LONG, truncation=Truncation(top_p=0.7), record_masks=True)
    batch = requests(LONG, samples=1) + requests(nucleus, samples=1)
    trajectories = made.sample(batch, lambda: made.once_under_way(lambda: made.weight_sync.sync(1)))
    assert all(t.segments[0].sampling_masks[-150:].all() for t in trajectories[3:])
    assert all(t.sampled_count == 150 and (np.diff(t.sampled_versions) >= 0).all() for t in trajectories)
    assert any(set(t.sampled_versions) == {0, 1} for t in trajectories)
    made.assert_sampled_by_the_backend(trajectories)


def test_each_token_of_an_interrupted_answer_keeps_the_experts_of_the_weights_that_read_it_first(models, tmp_path):
    path = biased(models("deepseek_v3"), tmp_path)
    with closing(Rig(path, count=1, routing_replay=True)) as made:
        tiny.step(made.backend, tiny.make_trajectories(1), Weighted(), 0.01)
        batch = requests(replace(LONG, record_experts=True), samples=1)
        trajectories = made.sample(batch, lambda: made.once_under_way(lambda: made.weight_sync.sync(1)))
    assert any(set(t.sampled_versions) == {0, 1} for t in trajectories)
    oracles = [tiny.load_oracle(path), tiny.load_oracle(path)]
    oracles[1].load_state_dict(made.backend.network.model.state_dict())
    for trajectory in trajectories:
        [segment] = trajectory.segments
        old, new = (np.sort(own_experts(oracle, segment.context)) for oracle in oracles)
        switch = [*segment.versions, 1].index(1) - 1 if 0 in segment.versions else 0
        assert (old != new).any()
        np.testing.assert_array_equal(np.sort(segment.experts[:-1]), np.concatenate([old[:switch], new[switch:]]))


@pytest.mark.parametrize(("count", "how"), [(1, "dead"), (2, "dead"), (1, "hung")])
def test_a_lost_server_is_restarted_with_the_current_weights_and_its_requests_are_reissued(rig, caplog, count, how):
    made, batch = rig(count=count, timeout_s=60 if how == "dead" else 3), requests(LONG, samples=2)
    made.update(1)
    fail = made.links[0].close if how == "dead" else partial(setattr, made.links[0], "frozen", True)
    trajectories = made.sample(batch, lambda: made.once_under_way(fail))
    assert len(made.links) == count + 1 and "Engine main/0 was lost" in caplog.text
    assert all(t.sampled_versions.tolist() == [1] * 150 for t in trajectories)
    made.assert_sampled_by_the_backend(trajectories)


def test_a_server_that_lives_but_finishes_nothing_is_restarted(rig, caplog):
    made = rig(count=1, timeout_s=2)
    made.links[0].server.generate = lambda request: asyncio.Event().wait()
    made.assert_sampled_by_the_backend(made.sample(requests(Sampling(4))))
    assert "finished no request for 2 s" in caplog.text


@pytest.mark.parametrize("method", ["pause", "begin_update", "receive", "commit", "generate"])
def test_a_server_that_breaks_in_the_middle_of_a_sync_is_replaced_within_it(rig, method):
    made = rig()
    setattr(made.links[1].server, method, None)
    targets, real = [], made.pool.targets
    made.pool.targets = lambda: targets.append(real()) or targets[-1]
    made.update(1)
    assert len(made.links) == 3 and not made.pool.has_lost_servers
    assert method not in ("pause", "begin_update") or [*targets[0]] == ["main/0"]
    made.assert_sampled_by_the_backend(made.sample(requests(Sampling(4))))


def test_syncing_older_or_the_same_weights_without_sampling_is_no_fault(rig, tmp_path):
    made, versions = rig(count=1), itertools.count(1)
    made.backend.save(tmp_path)

    def train():
        tiny.step(made.backend, tiny.make_trajectories(0), Weighted(), 0.01)

    for change in [train, partial(made.backend.load, tmp_path), partial(made.backend.load, tmp_path), train, train]:
        assert made.weight_sync.check(made.backend)["probe_gap"] < 1e-4
        change()
        made.weight_sync.sync(next(versions))
    made.assert_sampled_by_the_backend(made.sample(requests(Sampling(4))))


def test_a_sync_leaves_accumulated_gradients_alone(rig, models):
    made, other = rig(count=1, shares=True), tiny.make_backend(models())
    forward_backward = made.backend.forward_backward

    def and_sync(*arguments):
        result = forward_backward(*arguments)
        made.weight_sync.sync(1)
        assert made.weight_sync.check(made.backend)["probe_gap"] < 1e-4
        return result

    made.backend.forward_backward = and_sync
    for backend in (made.backend, other):
        tiny.step(backend, tiny.make_trajectories(0), Weighted(), 0.01)
    assert made.log.count("commit") == 2
    torch.testing.assert_close(made.backend.send_weights(dict), other.send_weights(dict), atol=0, rtol=0)


def test_a_probe_that_repeats_is_no_fault_while_the_synced_weights_repeat_too(rig):
    made = rig(count=1)
    made.weight_sync.check(made.backend)
    made.weight_sync.sync(1)
    tiny.step(made.backend, tiny.make_trajectories(0), Weighted(), 0.01)
    assert made.weight_sync.check(made.backend)["probe_gap"] > 1e-3


def test_a_sync_that_was_interrupted_can_be_made_again(rig, monkeypatch):
    made = rig(count=1)
    tiny.step(made.backend, tiny.make_trajectories(0), Weighted(), 0.01)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(made.pool, "targets", Mock(side_effect=KeyboardInterrupt))
        made.weight_sync.sync(1)
    made.weight_sync.sync(1)
    made.assert_sampled_by_the_backend(made.sample(requests(Sampling(4))))


def test_a_frozen_pool_restarts_its_servers_by_itself(rig):
    made = rig(count=1, trained=False)
    batch = requests(LONG, samples=1)
    made.assert_sampled_by_the_backend(made.sample(batch, lambda: made.once_under_way(made.links[0].close)))
    assert len(made.links) == 2


def test_restarts_run_out(rig):
    made = rig(count=1, restarts=0)
    made.links[0].close()
    with pytest.raises(RunStoppedError, match=r"main/0 was lost: its process was killed.*cluster\.max_restarts=0"):
        made.sample(requests(Sampling(4)))


def test_a_server_that_cannot_load_its_model_says_why(models):
    spec = ServerSpec("torch", ModelConfig(path="./nowhere"), "cpu", "float32", 512)
    pool = EnginePool({"main/0": partial(ThreadLink, spec, [])}, 60, 3, synced=True)
    with closing(pool), pytest.raises(InputError, match=r"Cannot load the model \./nowhere"):
        pool.pause()


def test_cancelling_aborts_the_request_in_the_server(rig):
    made = rig(count=1)

    async def cancel():
        task = asyncio.ensure_future(made.pool.generate(Request([3], Sampling(4000), 0, 0)))
        await asyncio.to_thread(made.once_under_way, lambda: None)
        task.cancel()

    asyncio.run(cancel())
    made.sample(requests(Sampling(2)))
    assert not made.links[0].server._submitted


def test_on_a_shared_device_each_side_makes_room_before_the_other_works(rig):
    made = rig(count=1, shares=True)
    policy = Colocated(made.backend, made.pool.sleep)

    def events(act):
        made.log.clear()
        act()
        return [event for event in made.log if event in ("rest", "sleep", "wake", "receive", "submit")]

    assert events(lambda: made.sample(requests(Sampling(2))))[:1] == ["submit"]
    assert events(lambda: policy.score(tiny.make_trajectories(0))) == ["sleep"]
    assert events(lambda: tiny.step(policy, tiny.make_trajectories(0), Weighted(), 0.01)) == []
    assert events(lambda: made.weight_sync.sync(1)) == ["rest", "receive", "rest", "wake", "submit"]
    assert events(policy.snapshot) == ["sleep"]
    assert events(lambda: made.sample(requests(Sampling(2))))[:3] == ["rest", "wake", "submit"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_parked_backend_holds_no_memory_and_then_trains_on_as_before(models, monkeypatch, dtype):
    monkeypatch.setattr("rltrain.models.cpu_offload._SLAB_BYTES", 5000)
    monkeypatch.setattr("rltrain.backends.fsdp.optimizer.mapped_zeros", lambda like: [*map(torch.zeros_like, like)])
    parked, other = (tiny.make_backend(models(), "critic", dtype=dtype) for _ in range(2))
    for seed in range(3):
        first, second = (
            tiny.step(backend, tiny.make_trajectories(seed), Weighted(), 0.01) for backend in (parked, other)
        )
        assert torch.equal(first.scores, second.scores) and first.grad_norm == second.grad_norm > 0
        parked._offload.offload(parked._tensors())  # `offload` does this for those that are on a GPU.
        storages = [tensor.untyped_storage() for tensor in parked._tensors()]
        assert not any(storage.nbytes() for storage in storages if storage.resizable())
        sent, expected = (backend.send_weights(dict) for backend in (parked, other))
        torch.testing.assert_close(sent, expected, atol=0, rtol=0)
        assert sum(not storage.nbytes() for storage in storages) >= 2 * len(sent)  # The moments stay away.
