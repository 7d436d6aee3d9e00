import compileall
import functools
import gc
import logging
import os
import secrets
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", CUDA_VISIBLE_DEVICES="")
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_TRACKING_URI="")
os.environ["OMP_NUM_THREADS"] = "1"  # Tiny models only lose by more.
os.environ.setdefault("NUMBA_CACHE_DIR", str(Path(__file__).parents[2] / ".pytest_cache" / "numba"))
# With a token of its own, Ray writes none into the home folder.
os.environ.update(RAY_AUTH_TOKEN=secrets.token_hex(), RAY_ADDRESS="")
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112  # At Ray's 15, its workers would wait for every other test.

import fork_server
import pytest

pytest.register_assert_rewrite("tiny", "parity")

SLOWEST = ["test_cluster", "test_agents", "test_resume", "test_vllm", "test_sync", "test_rehearse"]
WARM_CLUSTER = pytest.StashKey()

# A test that needs one of these has its name as a mark. Each maps to what it needs, and whether this machine has it.
NEEDS = {
    "posix": ("POSIX signals, forks or a shell", sys.platform != "win32"),
    "rlimit": ("a limit on memory that the kernel enforces: Linux", sys.platform == "linux"),
    "ray": ("Ray on Linux", sys.platform == "linux"),
    "vllm": ("vLLM: Linux", sys.platform == "linux"),
    "megatron": ("Megatron-Core: Linux and Python 3.12", sys.platform == "linux" and sys.version_info >= (3, 12)),
}


def pytest_configure(config):
    for mark, (what, _) in NEEDS.items():
        config.addinivalue_line("markers", f"{mark}: needs {what}")
    config.addinivalue_line("markers", "cold: its processes start as a user's do, and not from the fork servers")
    if not hasattr(config, "workerinput"):  # xdist's workers share their controller's.
        for package in ("rltrain", "rlgym", "tests/cpu/support"):  # Else, without bytecode, each process compiles them.
            compileall.compile_dir(Path(__file__).parents[2] / package, quiet=2)
        config.add_cleanup((stack := ExitStack()).close)
        stack.enter_context(fork_server.running())


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadGroupScheduling

    class ByFile(LoadGroupScheduling):
        """A file's tests go to one worker, as they share fixtures. So do all the tests on the warm cluster."""

        def _split_scope(self, nodeid):
            return "cluster" if nodeid.endswith("@cluster") else nodeid.partition("::")[0]

    return ByFile(config, log) if config.option.dist == "loadgroup" else None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the imports make stays to the end, and the garbage collector would walk all of it again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


def pytest_itemcollected(item):
    for mark, (what, here) in NEEDS.items():
        if not here and item.get_closest_marker(mark):
            item.add_marker(pytest.mark.skip(reason=f"needs {what}"))


def _refuse_skip(report):
    """On Linux everything is installed, so a skip that no mark declares hides a broken environment."""
    if report.skipped and sys.platform == "linux" and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"Declare this skip with a mark. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _refuse_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    declared = call.when == "setup" and (item.get_closest_marker("skip") or item.get_closest_marker("skipif"))
    return report if declared else _refuse_skip(report)


def _on_cluster(item):
    return item is not None and "cluster" in item.fixturenames


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """The tests on the warm cluster run in a row. Long files come next, so that none runs alone at the end."""

    def place(item):
        if _on_cluster(item):
            return 0, bool(item.get_closest_marker("megatron"))
        return 1, [*SLOWEST, item.path.stem].index(item.path.stem)

    items.sort(key=place)
    if hasattr(config, "workerinput"):
        for item in filter(_on_cluster, items):
            item.add_marker(pytest.mark.xdist_group("cluster"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Not in a fixture, which would come after those of a module."""
    with pytest.MonkeyPatch.context() as patch:
        if item.get_closest_marker("cold"):
            patch.delenv(fork_server.VARIABLE, raising=False)
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    try:
        return (yield)
    finally:  # While Ray runs, every run in this process would join it.
        if WARM_CLUSTER in item.config.stash and not _on_cluster(nextitem):
            item.config.stash[WARM_CLUSTER].stop()


@pytest.fixture
def cluster(request):
    """The test's runs join a Ray of four CPUs, whose workers are already running. Mark the test `ray`."""
    import warm

    warm_cluster = request.config.stash.setdefault(WARM_CLUSTER, warm.WarmCluster())
    with warm_cluster.joined(on_megatron=bool(request.node.get_closest_marker("megatron"))):
        yield


@pytest.fixture
def engines(monkeypatch):
    """`engines.plant = function` has each engine that then starts call `function(server)` in its own process."""
    import warm

    return warm.Engines(monkeypatch)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """`models(family, **config)` is the folder of a tiny model."""
    import tiny  # Not at the top: xdist's controller would load torch.

    @functools.cache
    def build(family="llama", **changes):
        return tiny.make_model(tmp_path_factory.mktemp(family), family, **changes)

    return build


@pytest.fixture(scope="session")
def base(models, tmp_path_factory):
    """The settings of a run that takes a fraction of a second."""
    import tiny

    rows = [{"prompt": "abc"[: 1 + i % 3] + f" {i}?", "answer": str(i % 10), "level": i} for i in range(12)]
    return {
        "model.path": models(),
        "data.train": tiny.write_jsonl(tmp_path_factory.mktemp("data") / "train.jsonl", rows),
        "reward.function": f"{tiny.REWARDS}:digits",
        "reward.workers": 1,
        "rollout.prompts_per_step": 3,
        "rollout.group_size": 4,
        "rollout.max_new_tokens": 6,
        "optim.lr": 1e-3,
        "trainer.steps": 3,
    }


@pytest.fixture
def train(base, tmp_path):
    """`train(name, **{"a.b": value})` runs in the test's folder `name`, and returns that folder."""
    import rltrain

    def run(name="run", callbacks=(), **changes):
        return rltrain.train({**base, "run.dir": tmp_path / name, **changes}, callbacks=callbacks)

    return run


@pytest.fixture
def closed_port():
    """The URL of a service that is down."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}/v1"


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "rltrain")
