"""The workflows, and the scripts in .ci that choose and run their GPU jobs. GitHub and Docker cannot run here."""

import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
import tomllib
from itertools import pairwise
from pathlib import Path

import pytest
import yaml

from rlgym.control.install_steps import STEPS
from rlgym.control.libraries import LIBRARIES

ROOT = Path(__file__).parents[3]
WORKFLOWS = sorted(ROOT.glob(".github/workflows/*.yml"))
LABELS = ["short", "fsdp", "megatron", "precision", "ckpt", "learn", "e2e", "one_gpu"]
SHA = "0123456789abcdef" * 2 + "01234567"


def entry(name, gpus=1, recipe="shared", prepared=None):
    file = f"tests/gpu/test_{name}.py"
    files = [file, f"examples/{recipe}.yaml"]
    node_id = f"{file}::test_{name}"
    return {"name": name, "gpus": gpus, "minutes": 30, "node_id": node_id, "files": files, "prepared": prepared}


TABLE = {label: [entry(f"{label}_a", recipe=label, prepared="geo3k" if label == "e2e" else None)] for label in LABELS}
TABLE["short"].append(entry("short_b", gpus=3))
TABLE["ckpt"].append(entry("ckpt_b", gpus=8))


def script(path, *arguments, **variables):
    command = [sys.executable, path] if path.suffix == ".py" else [path]
    return subprocess.run([*command, *arguments], env=os.environ | variables, capture_output=True, text=True)


def read(path):
    return yaml.safe_load(path.read_text(encoding="utf-8"))


def pull_request(action, *labels, source="us/rltrain"):
    """Under `labeled`, the last label is the new one."""
    head = {"sha": SHA, "repo": source and {"full_name": source}}
    request = {"number": 12, "head": head, "labels": [{"name": label} for label in labels]}
    added = {"label": {"name": labels[-1]}} if action == "labeled" else {}
    return {"action": action, "pull_request": request, "repository": {"full_name": "us/rltrain"}, **added}


def dispatch(target, infinite_run="false", evaluate="true"):
    return {"inputs": {"target": target, "infinite_run": infinite_run, "evaluate": evaluate}}


def try_select(event, *arguments, table=TABLE, **variables):
    Path("event.json").write_text(json.dumps(event))
    github = {"GITHUB_EVENT_PATH": "event.json", "GITHUB_SHA": "f" * 40, "GITHUB_REF_NAME": "rc/1", "GPU_EVALUATE": ""}
    return script(ROOT / ".ci/gpu_select.py", *arguments, SCENARIOS=json.dumps(table), **github | variables)


def select(*given, **named):
    result = try_select(*given, **named)
    assert result.returncode == 0, result.stderr
    return {key: json.loads(value) for key, value in (line.split("=", 1) for line in result.stdout.splitlines())}


def started(*given, **named):
    """The scenarios' names under each label, where an empty list only cancels."""
    outputs = select(*given, **named)
    names = {batch["label"]: [job["name"] for job in batch["jobs"]] for batch in outputs["batches"]}
    return names | {label: [] for label in outputs["idle"]}


def jobs(*given, **named):
    return [job for batch in select(*given, **named)["batches"] for job in batch["jobs"]]


def merge(touched=(), moved=(), on_main=()):
    """Leaves HEAD as GitHub does: the pull request's two commits, merged into a base that has moved on."""

    def git(*words):
        subprocess.run(["git", "-c", "user.name=ci", "-c", "user.email=ci@localhost", *words], check=True)

    def commit(files, text):
        for file in map(Path, files):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"{text} {file}")
        git("add", ".")
        git("commit", "--quiet", "--no-gpg-sign", "--allow-empty", "--message", text)

    git("init", "--quiet", "--initial-branch", "main")
    commit(moved, "base")
    git("switch", "--quiet", "--create", "request")
    for file in moved:
        git("mv", file, f"{file}.moved")
    commit(touched, "first")
    commit([], "second")
    git("switch", "--quiet", "main")
    commit(on_main, "later")
    git("merge", "--quiet", "--no-gpg-sign", "--no-ff", "--no-edit", "request")


def test_the_gpu_workflow_is_generated_from_the_scenarios():
    result = script(ROOT / ".ci/gpu_workflow.py", "--check")
    assert result.returncode == 0, result.stderr


def test_the_guide_shows_a_real_scenario_and_the_label_that_starts_it():
    guide = (ROOT / "docs/guides/add-a-test/SKILL.md").read_text(encoding="utf-8")
    assert yaml.safe_load(guide.split("---")[1]).keys() == {"name", "description"}
    file, label = re.search(r"pytest (\S+) --rehearse", guide)[1], re.search(r"pull request `(run-ci-\w+)`", guide)[1]
    shown = textwrap.dedent(re.search(r"```python\n(.*?) *```", guide, re.S)[1])
    assert shown == (ROOT / file).read_text(encoding="utf-8")
    steps = read(ROOT / ".github/workflows/gpu.yml")["jobs"]["select"]["steps"]
    chosen = jobs(pull_request("labeled", label), table=json.loads(steps[-1]["env"]["SCENARIOS"]))
    assert file in [job["node_id"].partition("::")[0] for job in chosen]


def test_a_scenario_that_a_pull_request_adds_is_missed_until_regenerating_and_then_selected(tmp_path):
    merge(["tests/gpu/test_new.py"])
    shutil.copytree(ROOT / ".ci", ".ci")
    shutil.copy(ROOT / "tests/gpu/scenarios.py", "tests/gpu")
    Path(".github/workflows").mkdir(parents=True)
    generator, module = tmp_path / ".ci/gpu_workflow.py", Path("tests/gpu/test_new.py")
    module.write_text("")
    assert script(generator).returncode == script(generator, "--check").returncode == 0
    module.write_text('from scenarios import scenario\n@scenario("ckpt", 2, "a", minutes=7)\ndef test_fresh(): pass')
    stale = script(generator, "--check")
    assert stale.returncode == 1 and "Run: uv run python .ci/gpu_workflow.py" in stale.stderr
    assert script(generator).returncode == 0

    workflow = read(Path(".github/workflows/gpu.yml"))
    [table] = [json.loads(step["env"]["SCENARIOS"]) for step in workflow["jobs"]["select"]["steps"] if "env" in step]
    targets = workflow[True]["workflow_dispatch"]["inputs"]["target"]["options"]  # YAML 1.1 reads `on` as true.
    assert targets == ["run-ci-ckpt", "run-ci-image", "fresh"]
    for event in [pull_request("labeled", "run-ci-changed"), *map(dispatch, targets)]:
        [job] = jobs(event, table=table)
        assert (job["node_id"], job["gpus"]) == ("tests/gpu/test_new.py::test_fresh", 2)

    shutil.copy(module, "tests/gpu/test_twin.py")
    assert "both declare fresh" in script(generator).stderr


@pytest.mark.parametrize("source", ["us/rltrain", "them/rltrain"])
def test_adding_a_label_starts_that_label_and_touches_no_other(source):
    event = pull_request("labeled", "run-ci-ckpt", "run-ci-short", source=source)
    assert started(event) == {"short": ["short_a", "short_b"]}
    assert started(pull_request("labeled", "run-ci-short", "bug", source=source)) == {}


@pytest.mark.parametrize("action", ["synchronize", "reopened"])
def test_a_push_to_a_branch_runs_all_of_its_labels(action):
    event = pull_request(action, "run-ci-fsdp", "bug", "run-ci-one_gpu")
    assert started(event) == {"fsdp": ["fsdp_a"], "one_gpu": ["one_gpu_a"]}
    assert started(pull_request(action, "bug")) == {}


@pytest.mark.parametrize("source", ["them/rltrain", None])
@pytest.mark.parametrize("action", ["synchronize", "reopened"])
def test_a_push_to_a_fork_runs_nothing_and_cancels_what_its_labels_started(action, source):
    event = pull_request(action, "run-ci-short", "run-ci-image", "run-ci-changed", source=source)
    assert select(event) == {"batches": [], "idle": ["short", "image", "changed"]}


def test_only_the_image_label_builds_and_it_leaves_time_for_that():
    plain, image = select(pull_request("synchronize", "run-ci-short", "run-ci-image"))["batches"]
    assert (plain["build"], image["build"]) == (False, True)
    names = ["short_a", "short_b", "fsdp_a", "megatron_a", "precision_a", "ckpt_a", "ckpt_b", "learn_a"]
    assert [job["name"] for job in image["jobs"]] == names
    first, second = plain["jobs"][0], image["jobs"][0]
    assert first["id"] != second["id"] and second["timeout"] > first["timeout"] > 30 + first["wait_s"] / 60


@pytest.mark.parametrize(
    ("changes", "names"),
    [
        ({"touched": ["tests/gpu/test_fsdp_a.py"], "on_main": ["examples/learn.yaml"]}, ["fsdp_a"]),
        ({"touched": ["examples/shared.yaml", "tests/gpu/test_short_b.py"]}, ["short_b", "ckpt_b"]),
        ({"moved": ["examples/e2e.yaml"]}, ["e2e_a"]),
        ({"touched": ["README.md"]}, []),
    ],
)
def test_changed_selects_the_scenarios_whose_files_the_pull_request_touches(changes, names):
    merge(**changes)
    assert started(pull_request("labeled", "run-ci-changed")) == {"changed": names}


def test_changed_leaves_out_what_another_label_runs_on_the_same_commit():
    merge(["examples/shared.yaml"])
    labels = ["run-ci-short", "run-ci-changed"]
    assert started(pull_request("synchronize", *labels)) == {"short": ["short_a", "short_b"], "changed": ["ckpt_b"]}
    assert started(pull_request("labeled", *labels, source="them/rltrain")) == {"changed": ["short_b", "ckpt_b"]}


def test_e2e_needs_no_label_for_trusted_code_and_never_runs_twice():
    def unlabelled(event):
        return started(event, "--unlabelled", "e2e")

    assert unlabelled(pull_request("opened")) == unlabelled({"ref": "refs/heads/main"}) == {"e2e": ["e2e_a"]}
    assert unlabelled(pull_request("synchronize", "run-ci-e2e")) == {}
    assert unlabelled(pull_request("synchronize", "run-ci-short", source="them/rltrain")) == {}
    both = jobs(pull_request("synchronize", "run-ci-e2e", "run-ci-fsdp"))
    assert {job["name"]: job["prepare"] for job in both} == {"e2e_a": "geo3k", "fsdp_a": None}


def test_a_dispatch_takes_a_label_or_a_scenario_and_repeats_only_if_asked():
    assert started(dispatch("run-ci-ckpt")) == {"ckpt": ["ckpt_a", "ckpt_b"]}
    [once], [endless] = jobs(dispatch("ckpt_b")), jobs(dispatch("ckpt_b", infinite_run="true"))
    assert (once["name"], once["repeat_s"], endless["repeat_s"]) == ("ckpt_b", 0, 20 * 3600)
    for job in [endless, *jobs(dispatch("run-ci-image", infinite_run=True))]:
        assert 0 < job["repeat_s"] < 60 * (job["timeout"] - 30) - job["wait_s"] and job["timeout"] <= 24 * 60


def test_a_job_asks_for_the_smallest_runner_that_fits_and_is_named_by_commit_and_pull_request():
    chosen = jobs(pull_request("synchronize", "run-ci-short", "run-ci-ckpt"))
    assert [job["runner"] for job in chosen] == ["gpus-1", "gpus-4", "gpus-1", "gpus-8"]
    assert {job["run_name"] for job in chosen} == {"0123456-pr12"}
    assert jobs(dispatch("ckpt_a"))[0]["run_name"] == "fffffff-rc-1"


@pytest.mark.parametrize(
    ("event", "variable", "evaluates"),
    [
        (pull_request("labeled", "run-ci-fsdp"), "", True),
        (pull_request("labeled", "run-ci-fsdp"), "false", False),
        (pull_request("labeled", "ci-no-eval", "run-ci-fsdp"), "true", False),
        (dispatch("fsdp_a", evaluate="false"), "", False),
        (dispatch("fsdp_a", evaluate=True), "false", True),
    ],
)
def test_evaluation_can_be_switched_off(event, variable, evaluates):
    assert [job["evaluate"] for job in jobs(event, GPU_EVALUATE=variable)] == [evaluates]


@pytest.mark.parametrize(
    ("event", "given", "message"),
    [
        (pull_request("labeled", "run-ci-shrot"), {}, "The labels are: run-ci-short"),
        (pull_request("labeled", "run-ci-short"), {"GPU_EVALUATE": "no"}, "Set it to true or false"),
        (dispatch("gone"), {}, "gone is not a scenario"),
        (dispatch("big"), {"table": {**TABLE, "fsdp": [entry("big", gpus=16)]}}, "big needs 16 GPUs"),
    ],
)
def test_a_selection_that_cannot_work_says_why(event, given, message):
    result = try_select(event, **given)
    assert result.returncode == 1 and message in result.stderr and not result.stdout


SCENARIO = """
import json, os, pathlib

def test_it(request):
    option = request.config.option
    assert request.config.inipath.parent.name == "gpu"
    seen = {name: getattr(option, name) for name in "runs gsm8k seed wandb run_name no_eval require_gpus".split()}
    seen |= {"devices": os.environ["CUDA_VISIBLE_DEVICES"], "left_over": os.path.exists(option.runs)}
    pathlib.Path(option.runs).mkdir(parents=True)
    with open("rounds.jsonl", "a") as rounds:
        print(json.dumps(seen), file=rounds)
    assert len(open("rounds.jsonl").readlines()) < 3
"""
OPTIONS = """
def pytest_addoption(parser):
    for name in ("runs", "gsm8k", "seed", "wandb", "run-name"):
        parser.addoption(f"--{name}")
    for name in ("no-eval", "require-gpus"):
        parser.addoption(f"--{name}", action="store_true")
"""


def program(name, body):
    """Puts a stand-in first on the PATH that this returns."""
    Path("bin").mkdir(exist_ok=True)
    Path("bin", name).write_text(f"#!{sys.executable}\nimport json, os, sys\n{body}\n")
    Path("bin", name).chmod(0o755)
    return f"{Path('bin').resolve()}:{os.environ['PATH']}"


def run_job(event, key="", **changes):
    """Through the real lock and pytest, with a scenario that records its options and fails in its third round."""
    [job] = jobs(event, table={**TABLE, "e2e": [entry("it", gpus=2, prepared="gsm8k")]})
    Path("tests/gpu").mkdir(parents=True)
    Path("tests/gpu/test_it.py").write_text(SCENARIO)
    Path("tests/gpu/conftest.py").write_text(OPTIONS)
    Path("tests/gpu/pytest.ini").write_text("[pytest]")
    Path("pytest.ini").write_text("[pytest]")
    Path("scratch/gsm8k").mkdir(parents=True)
    program("nvidia-smi", "print('0, GPU-a\\n1, GPU-b\\n2, GPU-c')")
    variables = {"PATH": program("rltrain", "print('rltrain', *sys.argv[1:])"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    variables |= {"CUDA_VISIBLE_DEVICES": "0,1,2", "GPU_LOCK_DIR": "locks", "WANDB_API_KEY": key, "WANDB_PROJECT": "p"}
    result = script(ROOT / ".ci/gpu_job.py", JOB=json.dumps(job | changes), SCRATCH="scratch", **variables)
    return result, [json.loads(line) for line in Path("rounds.jsonl").read_text().splitlines()]


@pytest.mark.posix
def test_a_job_prepares_its_data_and_runs_once_under_the_lock():
    result, rounds = run_job(pull_request("labeled", "ci-no-eval", "run-ci-e2e"))
    assert result.returncode == 0 and "rltrain prepare gsm8k --to scratch/gsm8k" in result.stdout
    given = {"runs": "scratch/runs", "gsm8k": "scratch/gsm8k", "no_eval": True, "require_gpus": True, "devices": "0,1"}
    assert rounds == [{**given, "seed": None, "wandb": None, "run_name": None, "left_over": False}]


@pytest.mark.posix
def test_an_infinite_run_takes_new_seeds_until_a_round_fails_and_keeps_only_that_round():
    result, rounds = run_job(dispatch("it", infinite_run="true"), key="secret")
    assert result.returncode == 1 and len({each["seed"] for each in rounds}) == len(rounds) == 3
    assert Path("scratch/runs").exists() and not any(each["left_over"] or each["no_eval"] for each in rounds)
    assert all((each["wandb"], each["run_name"]) == ("p", f"fffffff-rc-1-seed{each['seed']}") for each in rounds)
    assert f"--seed {rounds[-1]['seed']}" in result.stdout


@pytest.mark.posix
def test_an_infinite_run_that_reaches_its_limit_passes():
    result, rounds = run_job(dispatch("it", infinite_run="true"), repeat_s=0.05)
    assert result.returncode == 0 and len(rounds) == 1


ALWAYS = {"gym", "gymnasium", "replay", "sklearn", "torchrl"}
ENVIRONMENTS = {*LIBRARIES, "learning"} - ALWAYS
DATA = {"atari_dqn", "d4rl", "gen_dgrl", "minari", "openx", "roboset", "vd4rl"}
CUDA = {"brax", "jumanji", "replay", "vmas"}


def libraries(event, image="image", own_image="own"):
    """The hosted jobs and the GPU jobs, each by name."""
    Path("event.json").write_text(json.dumps(event))
    variables = {"GITHUB_EVENT_PATH": "event.json", "GPU_IMAGE": image, "LIBRARIES_IMAGE": own_image}
    result = script(ROOT / ".ci/library_select.py", **variables)
    assert result.returncode == 0, result.stderr
    hosted, cuda = (json.loads(line.partition("=")[2]) for line in result.stdout.splitlines())
    return [{job["name"]: job for job in some} for some in (hosted, cuda["jobs"])]


def test_every_library_mark_has_a_job_and_every_job_has_tests_and_packages_that_exist():
    hosted, cuda = libraries({"ref": "refs/heads/main"})
    texts = [path.read_text(encoding="utf-8") for path in ROOT.glob("tests/libraries/test_*.py")]
    marks = [re.findall(r'mark\.library\("(\w+)"\)', text) for text in texts]
    assert all(marks) and {name for own in marks for name in own} == set(hosted)
    assert {name for name, job in hosted.items() if job["own"]} == set(STEPS)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    known = {"--extra": project["project"]["optional-dependencies"], "--group": project["dependency-groups"]}
    for words in [(job["packages"] or "").split() for job in hosted.values()] + [j["packages"] for j in cuda.values()]:
        assert all(name in known[option] for option, name in zip(words[::2], words[1::2], strict=True))


@pytest.mark.parametrize(
    ("event", "image", "hosted", "cuda"),
    [
        (pull_request("opened"), "image", ALWAYS, set()),
        (pull_request("synchronize", "Data", "bug"), "image", ALWAYS | DATA, set()),
        (pull_request("synchronize", "Environments"), "image", ALWAYS | ENVIRONMENTS, CUDA),
        (pull_request("labeled", "Data", "Environments"), "image", ENVIRONMENTS, CUDA),
        (pull_request("labeled", "Environments"), "", ENVIRONMENTS, set()),
        (pull_request("labeled", "Environments", "bug"), "image", set(), set()),
        (pull_request("labeled", "Environments", source="them/rltrain"), "", ENVIRONMENTS, CUDA),
        (pull_request("labeled", "Environments", "Data", source="them/rltrain"), "", DATA, set()),
        (pull_request("synchronize", "Environments", source="them/rltrain"), "image", ALWAYS | ENVIRONMENTS, set()),
        ({"ref": "refs/heads/main"}, "image", ALWAYS | ENVIRONMENTS | DATA, CUDA),
    ],
)
def test_labels_gate_the_libraries_and_a_fork_gets_gpus_only_as_it_is_labelled(event, image, hosted, cuda):
    assert [set(some) for some in libraries(event, image)] == [hosted, cuda]


def test_the_libraries_that_no_index_has_run_only_in_an_image():
    given, unset = (libraries({"ref": "refs/heads/main"}, own_image=image)[0] for image in ("own", ""))
    assert {name for name, job in given.items() if job["image"]} == given.keys() - unset.keys() == {"habitat", "smacv2"}


@pytest.mark.posix
def test_a_librarys_gpu_job_installs_it_apart_and_tests_it_under_the_lock():
    job = libraries(pull_request("labeled", "Environments"))[1]["brax"]
    program("nvidia-smi", "print('0, GPU-a\\n1, GPU-b')")
    program("tests", "print(os.environ['CUDA_VISIBLE_DEVICES'], *sys.argv[1:]); sys.exit(3)")
    install = "os.renames('bin/tests', os.environ['UV_PROJECT_ENVIRONMENT'] + '/bin/python'); print(*sys.argv[1:])"
    variables = {"PATH": program("uv", install), "CUDA_VISIBLE_DEVICES": "0,1", "GPU_LOCK_DIR": "locks"}
    result = script(ROOT / ".ci/gpu_job.py", JOB=json.dumps(job), SCRATCH="scratch", **variables)
    assert result.returncode == 3 and result.stdout.splitlines() == [
        "sync --no-dev --group test --extra brax --group jax-cuda",
        "0 -m pytest tests/libraries --library brax --device cuda",
    ]


@pytest.mark.parametrize(
    ("options", "outcome"),
    [
        ("", "2 passed, 2 skipped"),
        ("--library here", "1 failed, 2 passed"),
        ("--library here --device cuda", "1 passed, 2 deselected"),
        ("--library gone", "absent is not installed"),
        ("--library here --library typo", "no test has the mark typo"),
    ],
)
def test_a_missing_library_is_skipped_unless_it_is_asked_for(options, outcome):
    Path("conftest.py").write_text((ROOT / "tests/libraries/conftest.py").read_text() + "\nNEEDS['gone'] = ['absent']")
    start = 'import pytest\npytestmark = pytest.mark.library("{}")\n'.format
    Path("test_gone.py").write_text(start("gone") + "import absent")
    tests = "def test_a(): pass\ndef test_b(device): pass\ndef test_c(): pytest.skip()"
    Path("test_here.py").write_text(start("here") + tests)
    command, variables = [sys.executable, "-m", "pytest", *options.split()], {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert outcome in result.stdout + result.stderr


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Runs .ci/gpu-container. Its Docker prints the arguments and the variables that it got."""
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name in ("IMAGE", "GPU_IMAGE"):
            monkeypatch.delenv(name)
    variables = {"PATH": program("docker", "print(json.dumps([sys.argv[1:], dict(os.environ)])); sys.exit(7)")}
    variables |= {name: str(tmp_path / name) for name in ("RUNNER_TEMP", "HF_HOME", "GPU_LOCK_DIR")}
    return lambda *words, **more: script(ROOT / ".ci/gpu-container", *words, CONTAINER="job", **variables, **more)


@pytest.mark.skipif(sys.platform != "linux", reason="GPU runners have Linux's bash.")
def test_a_container_gets_the_gpus_the_folders_and_a_proxy_that_spares_loopback(container, tmp_path):
    proxy = {"HTTPS_PROXY": "http://127.0.0.1:1", "no_proxy": "near"}
    result = container("run", "python", "a b", GPU_IMAGE="own", IMAGE="", HF_TOKEN="secret", **proxy)
    words, variables = json.loads(result.stdout)
    pairs = {f"{option} {value}" for option, value in pairwise(words)}
    assert result.returncode == 7 and words[-5:] == ["own", ".ci/gpu-container", "inside", "python", "a b"]
    assert pairs >= {"--gpus all", "--ipc host", "--ulimit memlock=-1", f"--volume {ROOT}:/opt/rltrain"}
    assert pairs >= {f"--volume {tmp_path}/HF_HOME:/huggingface", f"--volume {tmp_path}/GPU_LOCK_DIR:/gpu-locks"}
    assert pairs >= {f"--env {name}" for name in ("https_proxy", "HTTPS_PROXY", "no_proxy", "NO_PROXY", "HF_TOKEN")}
    assert variables["no_proxy"] == variables["NO_PROXY"] == "localhost,127.0.0.1,::1,near"
    assert variables["https_proxy"] == proxy["HTTPS_PROXY"] and "secret" not in " ".join(words)

    (tmp_path / "RUNNER_TEMP/scratch/weights").touch()
    cleaned = container("clean")
    assert cleaned.returncode == 0 and json.loads(cleaned.stdout.splitlines()[0])[0] == ["rm", "--force", "job"]
    assert not list((tmp_path / "RUNNER_TEMP").iterdir()) and (tmp_path / "HF_HOME").exists()
    assert "Set GPU_IMAGE" in container("run", "python").stderr


@pytest.mark.parametrize("path", WORKFLOWS, ids=lambda path: path.name)
def test_a_workflow_only_reads_has_deadlines_and_cancels_what_it_supersedes(path):
    workflow = read(path)
    assert workflow["permissions"] == {"contents": "read"}
    assert "workflow_call" in workflow[True] or workflow["concurrency"]["cancel-in-progress"]
    for job in workflow["jobs"].values():
        assert not job.get("permissions") and ("timeout-minutes" in job or "uses" in job)
        if "self-hosted" in job.get("runs-on", ""):
            assert "head.repo.full_name == github.repository" in job["if"]


def test_the_image_has_the_cuda_of_the_locked_torch_and_everything_uses_one_uv():
    def found(pattern, file):
        return re.search(pattern, (ROOT / file).read_text(encoding="utf-8"))[1]

    toolkit = found(r"\ncuda-toolkit==(\d+\.\d+\.\d+)", "requirements.lock")
    assert found(r"FROM nvidia/cuda:([\d.]+)-devel", "Dockerfile") == toolkit
    in_actions = found(r" version: (\S+)", ".github/actions/setup/action.yml")
    assert found(r"uv==(\S+)", ".ci/run") == found(r"uv==(\S+)", "Dockerfile") == in_actions


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere any skip is allowed.")
def test_a_mark_skips_a_test_where_it_cannot_run_and_an_undeclared_skip_fails():
    Path("conftest.py").write_text((ROOT / "tests/cpu/conftest.py").read_text() + "\nNEEDS['ray'] = ('Ray', False)")
    Path("test_module.py").write_text("import pytest\npytest.importorskip('absent')")
    tests = "@pytest.mark.ray\ndef test_a(): 1 / 0\n@pytest.mark.posix\ndef test_b(): pytest.skip('why')"
    Path("test_some.py").write_text(f"import pytest\n{tests}")
    command = [sys.executable, "-m", "pytest", "--strict-markers", "--continue-on-collection-errors", "-rsf"]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    assert (
        "1 failed, 1 skipped, 1 error" in output and "needs Ray" in output and "FAILED test_some.py::test_b" in output
    )
