import os
import secrets
import shutil
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest
from scenarios import LABELS

pytest.register_assert_rewrite("checks", "results", "stage")

GAPS = pytest.StashKey[dict]()
HEAVY = ("checkpoints", "model", "critic", "rollouts")
PREPARED = ("gsm8k", "geo3k")


def pytest_addoption(parser):
    add = parser.getgroup("GPU scenarios").addoption
    add("--rehearse", action="store_true", help="run on the CPU with tiny models, and download nothing")
    add("--require-gpus", action="store_true", help="fail a scenario that lacks GPUs or a package, and do not skip it")
    add("--runs", metavar="DIR", help="where the runs go; default: pytest's temporary folder")
    for name in PREPARED:
        add(f"--{name}", metavar="DIR", help=f"what `rltrain prepare {name}` wrote, in place of the Hub's copy")
    add("--no-eval", action="store_true", help="leave out evaluation, except where a scenario is about it")
    add("--seed", type=int, default=0)
    add("--wandb", metavar="PROJECT", help="send metrics to this Weights & Biases project")
    add("--run-name", metavar="PREFIX", help="begins the name of each run in Weights & Biases")


def pytest_configure(config):
    for label, subject in LABELS.items():
        config.addinivalue_line("markers", f"{label}: {subject}")
    config.stash[GAPS], option = {}, config.option
    if option.rehearse and (option.require_gpus or option.wandb):
        raise pytest.UsageError("--rehearse uses no GPU and sends nothing, which rules out --require-gpus and --wandb.")
    if option.run_name and not option.wandb:
        raise pytest.UsageError("--run-name has no effect without --wandb.")
    for name in PREPARED:
        if (folder := getattr(option, name)) and not Path(folder, "train.parquet").is_file():
            raise pytest.UsageError(f"--{name}: no train.parquet. Run: rltrain prepare {name} --to {folder}")
    # With a token of its own, Ray writes none into the home folder.
    os.environ.update(RAY_AUTH_TOKEN=secrets.token_hex(), RAY_ADDRESS="")
    if option.rehearse:
        os.environ.update(HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
        import fork_server

        config.add_cleanup((stack := ExitStack()).close)
        stack.enter_context(fork_server.running())


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    return 0  # Where pytest has taken pyproject.toml's settings after all. Scenarios would fight over the GPUs.


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent and not hasattr(item.function, "scenario"):
            raise pytest.UsageError(f"{item.nodeid} needs @scenario, or no workflow would run it.")


@pytest.fixture
def stage(request, tmp_path):
    from stage import Stage

    scenario, option = request.function.scenario, request.config.option
    folder = Path(option.runs).absolute() / scenario.name if option.runs else tmp_path
    made = Stage(scenario, folder, option)
    made.need_gpus()
    if folder.exists() and any(folder.iterdir()) and not (folder / ".scenario").exists():
        pytest.fail(f"--runs: {folder} holds files that no scenario wrote. Choose another folder.", pytrace=False)
    shutil.rmtree(folder, ignore_errors=True)  # Its runs would resume.
    folder.mkdir(parents=True)
    (folder / ".scenario").touch()
    return made


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if (stage := item.funcargs.get("stage")) and call.when == "call":
        if report.failed:
            report.sections.append(("runs", stage.describe_runs()))
        elif report.passed:
            item.config.stash[GAPS][stage.scenario.name] = stage.gaps
            for path in (path for name in HEAVY for path in stage.folder.glob(f"*/{name}")):
                shutil.rmtree(path)  # Hundreds of GB, for the largest.
    return report


def pytest_terminal_summary(terminalreporter, config):
    if not (config.option.rehearse and (gaps := config.stash[GAPS])):
        return
    terminalreporter.section("not exercised in this rehearsal")
    counts = Counter(gap for own in gaps.values() for gap in own)
    for gap in sorted(counts, key=counts.get, reverse=True):
        names = [name for name, own in gaps.items() if gap in own]
        terminalreporter.line(f"- {gap}. In {'every scenario' if len(names) == len(gaps) else ', '.join(names)}.")
