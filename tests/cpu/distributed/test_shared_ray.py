"""Several sessions in one process, on one private Ray."""

import asyncio
import os
import time
from contextlib import ExitStack

import cloudpickle
import pytest
import torch

from rltrain import InputError
from rltrain.config.load import load_config
from rltrain.distributed.cluster import Cluster
from rltrain.rpc.server import RpcServer

pytestmark = pytest.mark.ray


def make_cluster(stack, *overrides):
    return Cluster(load_config({"model.path": "m", "env.id": "compare"}, list(overrides)), stack)


def test_sessions_share_a_private_ray_close_in_any_order_and_take_no_gpu_twice(monkeypatch):
    """Ray hands out GPU numbers without touching a GPU, so this much runs anywhere."""

    import ray

    class Server(RpcServer):
        state = "new"

        async def wait(self):
            self.state = "waiting"
            try:
                await asyncio.Event().wait()
            finally:
                self.state = "cancelled"

        async def report(self):
            return self.state

    def wait_until(state):
        deadline = time.monotonic() + 60
        while engine.call("report").result(60) != state:
            assert time.monotonic() < deadline

    monkeypatch.setattr("rltrain.distributed.cluster.choose_device", torch.device)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    environment = dict(os.environ, SET_MEANWHILE="1")
    on_gpus = ["trainer.device=cuda", "trainer.workers=2"]
    with ExitStack() as first, ExitStack() as second:
        make_cluster(first, *on_gpus).reserve()
        monkeypatch.setenv("SET_MEANWHILE", "1")
        with pytest.raises(InputError, match=r"needs 2 GPUs.*other open sessions hold 2, has 1 free"):
            make_cluster(second, *on_gpus)
        with pytest.raises(InputError, match=r"another session of this process is on a private Ray"):
            make_cluster(second, "cluster.address=127.0.0.1:1")
        assert not make_cluster(second, "trainer.device=cpu").uses_ray

        on_cpus = make_cluster(second, "trainer.device=cpu", "trainer.workers=3")
        on_cpus.reserve()
        engine = on_cpus.launcher("main/0", cloudpickle.dumps(Server))()
        waiting = engine.call("wait")
        wait_until("waiting")
        first.close()
        assert waiting.cancel()
        wait_until("cancelled")
        assert make_cluster(second, *on_gpus).describe() == "on a private Ray"
    assert not ray.is_initialized() and dict(os.environ) == environment
