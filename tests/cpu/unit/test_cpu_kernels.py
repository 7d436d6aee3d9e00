"""The CPU's kernels: their results, and how they are compiled, kept and run."""

import multiprocessing
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from cpu_kernel_checks import CHECKS, paged_inputs

from rltrain.models.attention import AttentionOptions
from rltrain.models.kernels.cpu import library, operators


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("check", CHECKS)
def test_a_kernel_computes_its_formula(check):
    torch.manual_seed(0)
    check()


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="Only here is AVX2 a second build.")
def test_the_build_for_avx2_computes_them_too():
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
    subprocess.run([sys.executable, tiny.SUPPORT / "cpu_kernel_checks.py"], env=os.environ | avx2, check=True)


def test_no_bit_of_a_row_depends_on_other_rows_or_on_the_threads(threads):
    x, weight, options = torch.randn(133, 700), torch.randn(301, 700), AttentionOptions(window=150)
    q, *cache, rows, lengths = paged_inputs()
    products = torch.stack([operators.linear(row, weight) for row in x])
    alone = zip(q.split(1), rows.split(1), lengths.split(1), strict=True)
    attended = torch.cat([operators.paged_attention(own, *cache, *where, options) for own, *where in alone])
    for count in (1, 2, 7):
        threads(count)
        for size in (2, 7, 133):
            assert torch.equal(operators.linear(x[:size], weight), products[:size])
        assert torch.equal(operators.paged_attention(q, *cache, rows, lengths, options), attended)


def test_two_python_threads_get_their_own_results():
    inputs, options = [paged_inputs() for _ in range(2)] * 50, AttentionOptions()
    expected = [operators.paged_attention(*own, options) for own in inputs[:2]] * 50
    with ThreadPoolExecutor(2) as pool:
        assert all(map(torch.equal, pool.map(lambda own: operators.paged_attention(*own, options), inputs), expected))


@pytest.mark.skipif(platform.system() != "Linux", reason="It forks.")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_runs_the_kernels_that_its_parent_loaded():
    x = torch.randn(9, 70)
    expected = operators.linear(x, x)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(not torch.equal(operators.linear(x, x), expected)), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda x: operators.linear(x.bfloat16(), x), TypeError),
        (lambda x: operators.linear(x, x.to("meta")), TypeError),
        (lambda x: operators.linear(x, x[:, :2]), ValueError),
        (lambda x: operators.linear(x, x, x[0, :2]), ValueError),
        (lambda x: operators.linear(x, x, addend=x[:2]), ValueError),
        (lambda x: operators.rms_norm(x, x[0, :2], 1e-6, 0), ValueError),
        (lambda x: operators.gated_activation(x, x[:2], "silu"), ValueError),
        (lambda x: operators.write(x[:, None], x[:, None], torch.arange(4), x[:, None, :2], x[:, None]), ValueError),
        (lambda x: operators.address(x.T, 16), TypeError),
    ],
)
def test_a_tensor_that_a_kernel_would_misread_is_refused(call, error):
    with pytest.raises(error):
        call(torch.ones(4, 4))


class TestLoading:
    @pytest.fixture
    def builds(self, tmp_path, monkeypatch):
        """Each compilation, which is cut down to the smallest kernel."""
        from rltrain.models.kernels.cpu.source import build, layers

        made, compile_all = [], build.object_code
        monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(build, "_KERNELS", [layers.rms_norm])
        monkeypatch.setattr(build, "object_code", lambda target: made.append(target) or compile_all(target))
        return made

    @staticmethod
    def load_and_run():
        x, weight, output = torch.full((5,), 3.0), torch.arange(5.0), torch.empty(5)
        kernel = library.Kernel(library._engine.__wrapped__(), "rms_norm")
        kernel(1, 1, x.data_ptr(), weight.data_ptr(), output.data_ptr(), 5, 0, 0)
        torch.testing.assert_close(output, weight)

    def test_they_are_compiled_again_only_if_damaged_or_for_another_processor(self, builds, tmp_path, monkeypatch):
        self.load_and_run()
        self.load_and_run()
        assert len(builds) == 1
        [kept] = (tmp_path / "rltrain").iterdir()
        kept.write_bytes(kept.read_bytes()[:-9])
        self.load_and_run()
        self.load_and_run()
        assert len(builds) == 2
        monkeypatch.setenv("NUMBA_CPU_NAME", "generic")
        self.load_and_run()
        assert len(builds) == 3

    def test_they_run_where_nothing_can_be_kept(self, builds, tmp_path):
        (tmp_path / "rltrain").touch()
        self.load_and_run()
        assert len(builds) == 1

    def test_a_failure_to_load_is_a_warning(self, monkeypatch, caplog):
        monkeypatch.setattr(library, "kernel", lambda name: 1 / 0)
        assert not library.kernels_load.__wrapped__()
        assert "the CPU's kernels did not load: ZeroDivisionError" in caplog.text
