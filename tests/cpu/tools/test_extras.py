"""The settings of the flash-attn extra. Nothing else notices when they go stale, since no test installs it."""

import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[3]
UV = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["uv"]
LINES = (ROOT / "requirements.lock").read_text(encoding="utf-8").splitlines()
LOCKED = {r.name: r.specifier for r in (Requirement(line.rstrip("\\")) for line in LINES if line[:1].isalnum())}


def test_the_locked_source_packages_have_declared_metadata_so_that_locking_builds_nothing():
    declared = {entry["name"]: f"=={entry['version']}" for entry in UV["dependency-metadata"]}
    assert declared == {name: str(LOCKED[name]) for name in ("flash-attn", "transformer-engine-torch")}


def test_transformer_engine_is_locked_in_one_version_for_the_cuda_of_torch():
    cuda = next(iter(LOCKED["cuda-toolkit"])).version.partition(".")[0]
    parts = {name: version for name, version in LOCKED.items() if name.startswith("transformer-engine-")}
    assert parts == {f"transformer-engine-{part}": LOCKED["transformer-engine"] for part in ("torch", f"cu{cuda}")}


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="The extra is built by GCC on Linux.")
def test_flash_attn_is_compiled_as_cpp20_although_it_asks_for_cpp17(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    Path("new.cpp").write_text("static_assert(__cplusplus >= 202002L);\n")

    def compiles(*flags):
        command = ["g++", *flags, "-c", "new.cpp", "-o", "new.o", "-std=c++17"]
        return subprocess.run(command, capture_output=True).returncode == 0

    assert not compiles("-std=c++20")
    assert compiles(*shlex.split(UV["extra-build-variables"]["flash-attn"]["CPPFLAGS"]))
