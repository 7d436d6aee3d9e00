"""`rltrain doctor`, on installs that are broken on purpose. Only the GPUs' answers are made up."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from rltrain.cli import main
from rltrain.tools import doctor
from rltrain.tools.doctor import libraries, machine, packages, probe

GB = 2**30


def install(folder, name, version, code=None, requires=(), module=None):
    info = folder / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir(parents=True)
    fields = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {line}" for line in requires)]
    (info / "METADATA").write_text("\n".join(["Metadata-Version: 2.1", *fields, ""]))
    if code is not None:
        file = folder / (module or f"{name.replace('-', '_')}/__init__.py")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(code)
        (info / "RECORD").write_text(f"{file.relative_to(folder).as_posix()},,\n")


@pytest.fixture
def site(tmp_path, monkeypatch):
    """What is installed here comes first."""
    (tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "site")
    return tmp_path / "site"


def only(check):
    [finding] = check()
    return finding


def test_this_install_has_no_problem(monkeypatch, capsys):
    """The probes run in this process, which has loaded most of it already. vLLM's and Megatron's would change it."""
    monkeypatch.setattr(libraries._Child, "ask", lambda self, name: json.loads(json.dumps(probe.PROBES[name]() or {})))
    left_out = ["vllm", "megatron-core", "math-verify", "datasets", *["Sandbox"] * (sys.platform != "linux")]
    monkeypatch.setattr(libraries, "PROBES", [name for name in probe.PROBES if name not in left_out])
    assert main(["doctor"]) == 0
    out = capsys.readouterr().out
    assert "Not checked" not in out and "No problems." in out
    for topic in ("Packages", "rlgym", "torch", "transformers", "peft", "rltrain", "bitsandbytes"):
        assert re.search(rf"^ok +{topic} ", out, re.M)
    assert list(Path().iterdir()) == []


def test_libraries_that_raise_crash_or_exit_are_each_reported_and_the_rest_is_still_checked(site):
    install(site, "torch", "2.14.0", 'raise RuntimeError("Cannot load") from OSError("libcudnn.so.9: no such file")')
    install(site, "datasets", "5.0", "import os; os._exit(77)")
    install(site, "pyarrow", "20.0", "", module="pyarrow/parquet.py")
    install(site, "gymnasium", "1.2", "raise SystemExit(0)")
    install(site, "math-verify", "0.9", "print('{ noise')")
    install(site, "ray", "2.61.0", "")
    for name in ("pyarrow", "pydantic", "yaml", "rich", "numpy", "psutil"):
        (site / name).mkdir(exist_ok=True)
        (site / name / "__init__.py").write_text("" if name == "pyarrow" else f"raise ImportError('{name} is broken')")
    command = [sys.executable, "-c", "import sys; from rltrain.cli import main; sys.exit(main(['doctor']))"]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "PYTHONPATH": str(site)})
    assert done.returncode == 1
    assert re.fullmatch(r"error: \d+ problems will break runs\. .*\n", done.stderr)
    for line in [
        r"problem +torch +2.14.0 does not load. OSError: libcudnn.so.9: no such file\n +Fix: pip install .*torch==2.14",
        r"problem +datasets .*crashed.*status 77",
        r"problem +gymnasium .*SystemExit",
        r"ok +math-verify +0.9",
        r"warning +Memory +Not checked. ImportError: psutil is broken",
        r"\w+ +Temporary files",
    ]:
        assert re.search(f"^{line}", done.stdout, re.M), done.stdout


def test_a_library_that_hangs_is_given_up(site, monkeypatch):
    install(site, "ray", "2.61.0", "import time; time.sleep(600)")
    monkeypatch.setattr(libraries, "PROBES", ["ray"])
    monkeypatch.setattr(libraries, "TIMEOUT_S", 1)
    assert "took over 1 s" in only(libraries.libraries).text


def test_versions_are_held_to_the_bounds_and_pins_that_the_packages_declare(site):
    install(site, "rltrain", "1", requires=["peft>=0.19", "gone", "vllm==0.35.0; extra == 'vllm'"])
    install(site, "peft", "0.10.0")
    install(site, "vllm", "0.34.1", requires=["torch==1.0"])
    found = list(packages.versions())
    assert {finding.level for finding in found} == {"problem"}
    assert [finding.text.partition(",")[0] for finding in found] == [
        "rltrain needs peft>=0.19",
        "rltrain needs gone",
        "rltrain needs vllm==0.35.0",
        "vllm needs torch==1.0",
    ]
    assert found[2].fix.startswith("pip install 'vllm==0.35.0'")


def test_the_other_rlgym_is_found_by_any_of_its_distributions_or_as_a_folder(site, monkeypatch):
    install(site, "rlgym-my-envs", "1", "")
    assert only(packages.rlgym_clash).level == "ok"
    (site / "rlgym").mkdir()
    (site / "rlgym/__init__.py").touch()
    monkeypatch.delitem(sys.modules, "rlgym", raising=False)
    monkeypatch.syspath_prepend(site)
    assert only(packages.rlgym_clash).text == f"{site / 'rlgym'} hides rltrain's rlgym."
    install(site, "rlgym-api", "2.0.0", "", module="rlgym/api/__init__.py")
    install(site, "rlgym", "2.0.1")
    monkeypatch.syspath_prepend(site)
    assert only(packages.rlgym_clash).fix.startswith("pip uninstall rlgym rlgym-api,")


def smi(cuda):
    return f"| NVIDIA-SMI 550.54.15    Driver Version: 550.54.15    CUDA Version: {cuda}     |"


H100 = {"name": "H100", "capability": [9, 0], "total": 80 * GB, "free": 79 * GB}


@pytest.mark.parametrize(
    ("cuda", "gpus", "driver", "visible", "level", "said"),
    [
        ("13.0", [], None, None, "absent", "runs use the CPU"),
        ("13.0", [], smi("12.4"), None, "problem", "Install a torch built for CUDA 12, or upgrade the driver"),
        (None, [], smi("13.0"), None, "problem", "This torch has no CUDA"),
        ("12.8", [], smi("12.4"), "7", "problem", "CUDA_VISIBLE_DEVICES=7"),
        ("13.0", [], smi("13.0"), "", "warning", "hides them all"),
        ("13.0", [], "Driver/library version mismatch\n", None, "warning", "version mismatch"),
        ("13.0", [H100], smi("13.0"), None, "ok", "H100, compute capability 9.0, 80 GB"),
        ("13.0", [H100 | {"free": 9 * GB}], smi("13.0"), None, "warning", "only 9 GB free"),
        ("13.0", [H100 | {"capability": [7, 5]}], smi("13.0"), None, "warning", "lacks bfloat16"),
        ("13.0", [H100 | {"error": "no kernel image"}], smi("13.0"), None, "problem", "no kernel image"),
    ],
)
def test_torch_is_compared_with_the_driver(monkeypatch, cuda, gpus, driver, visible, level, said):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    [finding] = libraries.devices(cuda, {"gpus": gpus}, driver)
    assert finding.level == level and said in finding.text + finding.fix


@pytest.mark.skipif(sys.platform != "linux", reason="these limits are Linux's")
def test_a_cramped_machine_gets_warnings_with_fixes_and_no_failure(monkeypatch, tmp_path, capsys):
    import resource

    (blobs := tmp_path / "cache/models--org--name/blobs").mkdir(parents=True)
    (blobs / "0a.incomplete").touch()
    Path("runs").touch()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(machine, "SHARED_MEMORY", tmp_path / "absent")
    monkeypatch.setattr(libraries, "PROBES", ["Sandbox"])
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("RAY_TMPDIR", "/" + "x" * 39)
    monkeypatch.delitem(doctor.CHECKS, "Packages")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1000, limits[1]))
    try:
        assert main(["doctor"]) == 0
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    out = capsys.readouterr().out
    for topic, text, fix in [
        ("Sandbox", "cannot run", "install bubblewrap"),
        ("Shared memory", "0 MB free", "--shm-size"),
        ("Open files", "may open 1000", "ulimit"),
        ("Working folder", "cannot be written", "run.dir"),
        ("Model cache", "org/name was cut short", "incomplete"),
        ("Ray settings", "too long", "RAY_TMPDIR"),
    ]:
        assert re.search(rf"^warning +{topic} .*{text}.*\n +Fix: .*{fix}", out, re.M), out
