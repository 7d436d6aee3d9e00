"""CUDA graphs of a decoding step, which launch its hundreds of small kernels as one."""

import gc
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from rltrain.errors import describe
from rltrain.models.kernels.triton_support import triton_obstacle
from rltrain.models.network import Network

log = logging.getLogger(__name__)

Forward = Callable[[Tensor], Tensor]


def padded_size(rows: int) -> int:
    """Few sizes, since each is captured once for every cache. A padding row costs little: it reads one key."""
    return max(8, 1 << (rows - 1).bit_length()) if rows <= 64 else -(-rows // 64) * 64


class _Graph(NamedTuple):
    """A captured call, with the tensors that every replay reads and writes."""

    replay: Callable[[], None]
    inputs: Tensor
    output: Tensor


class StepGraphs:
    """Runs a model's forward pass by a graph for each shape of its input.

    The first call with a shape runs as it is, which compiles its kernels and shows whether it waits for the device.
    The second is captured. A graph holds addresses, so it sees weights that change in place, and is captured again
    once any has moved.
    """

    def __init__(self, model: nn.Module, pool: "GraphPool") -> None:
        self._model, self._pool, self._usable = model, pool, True
        self._graphs: dict[torch.Size, _Graph] = {}
        self._warm: set[torch.Size] = set()
        self._weights: list[dict[str, Any]] = []
        self._addresses: list[int] = []

    def clear(self) -> None:
        """Drops the graphs, as when their KV cache goes."""
        self._graphs, self._weights = {}, []

    def run(self, forward: Forward, inputs: Tensor, moves: int) -> Tensor:
        """`forward(inputs)`, good until the next call. `moves` must change when any other tensor that it uses moves."""
        if not self._usable:
            return forward(inputs)
        if inputs.shape not in self._warm:
            return self._warm_up(forward, inputs)
        if (addresses := [moves, *self._weight_addresses()]) != self._addresses:
            self.clear()
            self._addresses = addresses
        if graph := self._graphs.get(inputs.shape) or self._capture(forward, inputs):
            graph.inputs.copy_(inputs)
            graph.replay()
            return graph.output
        return forward(inputs)

    def _weight_addresses(self) -> list[int]:
        if not self._weights:  # Walking the modules takes as long as a small step.
            self._weights = [own for part in self._model.modules() for own in (part._parameters, part._buffers) if own]
        return [tensor.data_ptr() for own in self._weights for tensor in own.values() if tensor is not None]

    def _warm_up(self, forward: Forward, inputs: Tensor) -> Tensor:
        with device_waits() as places:
            output = forward(inputs)
        if places:
            self._turn_off(f"the model waits for the GPU at {places[0]}")
        self._warm.add(inputs.shape)
        return output

    def _capture(self, forward: Forward, inputs: Tensor) -> _Graph | None:
        static = inputs.clone()
        try:
            replay, output = self._pool.capture(forward, static)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._turn_off(f"the model cannot be captured. {describe(error)}")
            return None
        self._graphs[inputs.shape] = _Graph(replay, static, output)
        return self._graphs[inputs.shape]

    def _turn_off(self, obstacle: str) -> None:
        _log_obstacle(obstacle)
        self._usable = False
        self.clear()


def choose_graphs(network: Network) -> StepGraphs | None:
    if not (network.packed and network.device.type == "cuda"):
        return None
    if obstacle := "routing replay reads every step's experts" if network.routers else triton_obstacle():
        _log_obstacle(obstacle)
        return None
    return StepGraphs(network.model, GraphPool(network.device))


def _log_obstacle(obstacle: str) -> None:
    log.warning(f"Sampling without CUDA graphs, which is slow: {obstacle.rstrip('.')}.")


class GraphPool:
    """The memory that a model's graphs share, and the stream that they are captured on. Both outlast the graphs."""

    def __init__(self, device: torch.device) -> None:
        self._memory, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        self._first: torch.cuda.CUDAGraph | None = None
        """torch retires a pool with its last graph. A new one for each rollout would pile up in the allocator."""

    def capture(self, forward: Forward, inputs: Tensor) -> tuple[Callable[[], None], Tensor]:
        """Runs no kernel. Not by `torch.cuda.graph`, which always waits for the device and empties the allocator."""
        with suppress(torch.OutOfMemoryError):
            return self._capture(forward, inputs)
        torch.cuda.empty_cache()  # During a capture, the allocator cannot free what training left in its cache.
        return self._capture(forward, inputs)

    def _capture(self, forward: Forward, inputs: Tensor) -> tuple[Callable[[], None], Tensor]:
        graph = torch.cuda.CUDAGraph()
        self._first = self._first or graph
        with torch.cuda.stream(self._stream), _without_collection():
            graph.capture_begin(self._memory, capture_error_mode="thread_local")
            try:
                output = forward(inputs)
            finally:
                self._end(graph)
        return graph.replay, output

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # After a call that CUDA forbids in a capture, torch 2.11 leaves its allocator and its random generator
            # capturing. The one could then free no memory, and the other draw no number, until a capture succeeds.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._stream.device.index, self._memory)
            harmless = torch.cuda.CUDAGraph()
            harmless.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=self._stream.device)
            harmless.capture_end()
            raise


@contextmanager
def _without_collection() -> Iterator[None]:
    """The garbage may hold another graph, and freeing that would spoil the capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def device_waits() -> Iterator[list[str]]:
    """Yields a list that gets the file and line of each call in this thread that waits for the GPU."""
    places, thread = list[str](), threading.get_ident()

    def note(message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: object) -> None:
        # The mode and the warnings are the whole process's, and a user's tool may use the GPU in another thread.
        if threading.get_ident() == thread and "called a synchronizing" in str(message):
            places.append(f"{Path(filename).name}:{lineno}")

    with warnings.catch_warnings(action="always"):
        mode, warnings.showwarning = torch.cuda.get_sync_debug_mode(), cast(Any, note)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield places
        finally:
            torch.cuda.set_sync_debug_mode(mode)
