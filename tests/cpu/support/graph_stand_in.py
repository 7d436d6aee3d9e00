"""CUDA graphs on a CPU: operators are recorded once, and replayed on the same memory without the model's Python."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rltrain.models.attention import AttentionOptions
from rltrain.models.decoding import cuda_graphs
from rltrain.models.decoding.paged_attention import PagedKernels, paged_attention

_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _waits(operator, args):
    if operator is torch.ops.aten.index.Tensor:  # Only a mask makes its shape depend on values.
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool(_WAITING & set(operator.tags))


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.waits, self.overwritten = [], [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if _waits(operator, args):
            self.waits.append(str(operator))
        if operator._schema.is_mutable:
            self.overwritten.append((args[0].detach(), args[0].clone()))
        result = operator(*args, **kwargs or {})
        if not (operator.is_view or torch.Tag.inplace_view in operator.tags):
            # Aliases, which stay with the memory when a parameter is given other data.
            self.calls.append((operator, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, result))))
        return result


@torch.library.custom_op("stand_in::paged_attention", mutates_args=())
def _one_launch(
    tensors: list[torch.Tensor],
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Like the GPU's kernel, it reads the lengths by itself."""
    return paged_attention(*tensors, AttentionOptions(scale, window, softcap, sinks))


KERNELS = PagedKernels(attention=lambda *given: _one_launch(list(given[:-1]), *vars(given[-1]).values()))


class Pool:
    """A `GraphPool` that counts."""

    def __init__(self):
        self.captures = self.replays = 0

    def capture(self, forward, inputs):
        with _Recorder() as recorder:
            output = forward(inputs)
        assert not recorder.waits
        for tensor, before in reversed(recorder.overwritten):  # A capture runs nothing.
            tensor.copy_(before)
        output.fill_(torch.nan)
        self.captures += 1

        def replay():
            self.replays += 1
            for operator, args, kwargs, result in recorder.calls:
                for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                    old.copy_(new)

        return replay, output


@contextmanager
def device_waits():
    with _Recorder() as recorder:
        yield recorder.waits


def decode_as_on_a_gpu(monkeypatch):
    """For every torch engine that is made from now on."""
    pool = Pool()
    monkeypatch.setattr(cuda_graphs, "device_waits", device_waits)
    monkeypatch.setattr(
        "rltrain.engines.torch.choose_graphs", lambda network: cuda_graphs.StepGraphs(network.model, pool)
    )
    monkeypatch.setattr("rltrain.models.decoding.paged_decoder.choose_kernels", lambda device: KERNELS)
    return pool
