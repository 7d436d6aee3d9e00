"""Does again, in smaller pieces, what has run out of memory."""

import gc
import logging
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rltrain.backends.protocol import Loss, PassResult, T
from rltrain.distributed.deployment import Parts
from rltrain.engines.torch import TorchEngine
from rltrain.errors import WorkersOutOfMemoryError, is_out_of_memory
from rltrain.memory.fitter import Fitter
from rltrain.memory.replay import RecordedLoss, RecordingLoss
from rltrain.models.cpu.allocator import release_freed_memory
from rltrain.types import Completion, Request, Trajectory

log = logging.getLogger(__name__)

_NO_SMALLER_CACHE = "The KV cache held only one sequence."


def retrying(parts: Parts, fitter: Fitter, on_ray: bool) -> Parts:
    """The same parts, following the fitter's plan."""

    def wrap(model: Any) -> Any:
        if not hasattr(model, "refit"):  # There is none, or an engine serves it.
            return model
        fitter.models.append(model)
        return RetryingModel(model, fitter, on_ray)

    trained = {role: wrap(model) for role, model in parts.trained.items()}
    engine = RetryingEngine(parts.engine, fitter) if isinstance(parts.engine, TorchEngine) else parts.engine
    return replace(parts, trained=trained, reference=wrap(parts.reference), teacher=wrap(parts.teacher), engine=engine)


class RetryingModel:
    """A `Backend` or a `Scorer` whose passes are done again under a smaller plan if they run out of memory."""

    def __init__(self, model: Any, fitter: Fitter, on_ray: bool) -> None:
        self._model, self._fitter, self._on_ray = model, fitter, on_ray
        self._accumulated: list[tuple[list[Trajectory], RecordedLoss]] = []
        """The calls whose gradients the model has added up."""

    def score(self, trajectories: Sequence[Trajectory]) -> Tensor:
        scores: Tensor = self._attempt(lambda _: self._model.score(trajectories), trajectories, trains=False)
        return scores

    def forward_backward(self, trajectories: Sequence[Trajectory], loss: Loss, weight: float = 1.0) -> PassResult:
        earlier, self._accumulated = self._accumulated, []

        def run(is_retry: bool) -> PassResult:
            # A backward pass that died half-way has added to some gradients, so the model has dropped them all.
            for call in earlier if is_retry else ():
                self._model.forward_backward(*call)
            recorded = RecordedLoss()
            own = loss if self._on_ray else RecordingLoss(loss, recorded)
            result: PassResult = self._model.forward_backward(trajectories, own, weight)
            self._accumulated = [] if self._on_ray else [*earlier, (list(trajectories), recorded)]
            return result

        return self._attempt(run, trajectories, trains=True)

    def optim_step(self, lr: float, grad_scale: float = 1.0) -> dict[str, float]:
        self._accumulated = []
        metrics: dict[str, float] = self._model.optim_step(lr, grad_scale)
        return metrics

    def zero_grad(self) -> None:
        self._accumulated = []
        self._model.zero_grad()

    def load(self, folder: Path) -> None:
        self._model.load(folder)
        self._accumulated = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def _attempt(self, run: Callable[[bool], T], trajectories: Sequence[Trajectory], trains: bool) -> T:
        fitter = self._fitter
        fitter.expect(trajectories)
        first = fitter.plan
        while True:
            try:
                return run(fitter.plan != first)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                _let_go(error)
                if (smaller := fitter.smaller(trajectories, trains)) is None:
                    fitter.adopt(first)  # Smaller pieces did not help, so they would only be slower.
                    raise
                if self._on_ray:
                    fitter.plan = smaller
                    fitter.remember(fitter.record)
                    message = f"A worker ran out of memory. New ones need less with {smaller.describe_pieces()}."
                    raise WorkersOutOfMemoryError(message) from error
            _release()
            log.warning(f"The memory ran out, so the pass is done again with {smaller.describe_pieces()}.")
            fitter.adopt(smaller)


class RetryingEngine:
    """The torch engine in the session's own process, whose cache is halved if it runs out of memory."""

    def __init__(self, engine: TorchEngine, fitter: Fitter) -> None:
        self._engine, self._fitter = engine, fitter
        self._planned = engine.cache_tokens
        """A smaller size takes its place once a request has ended with it."""

    async def generate(self, request: Request) -> Completion:
        engine = self._engine
        while True:
            tried = engine.cache_tokens
            try:
                completion = await engine.generate(request)
            except Exception as error:
                if not is_out_of_memory(error) or _NO_SMALLER_CACHE in getattr(error, "__notes__", ()):
                    raise
                if engine.cache_tokens != tried:  # All requests get the one error, and the first has acted on it.
                    continue
                if tried <= (least := len(request.token_ids) + request.sampling.max_new_tokens):
                    error.add_note(_NO_SMALLER_CACHE)
                    engine.cache_tokens = self._planned
                    raise
            else:
                if tried < self._planned:
                    self._planned = tried
                    self._fitter.adopt(replace(self._fitter.plan, cache_tokens=tried, reduced=True))
                return completion
            _release()
            engine.cache_tokens = max(least, tried // 2)
            log.warning(f"The memory ran out, so sampling goes on with rollout.cache_tokens={engine.cache_tokens}.")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


def _let_go(error: BaseException | None) -> None:
    """An error's frames hold the activations."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


def _release() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    release_freed_memory()
