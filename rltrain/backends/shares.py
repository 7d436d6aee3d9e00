"""The driver's side of a pass: it plans the micro-batches once, gives each worker its share, and joins the results."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rltrain.backends.batching import Lengths, Packing, Prefix
from rltrain.backends.prefix_plan import Planner
from rltrain.backends.protocol import Loss, PassResult
from rltrain.sampling_masks import SamplingMasks
from rltrain.types import Experts, Images, Segment, Trajectory


@dataclass(frozen=True)
class InputSpec:
    """What one worker's part of a model takes in. Workers that divide the same tokens have equal specs."""

    packing: Packing
    token_budget: int
    data_rank: int = 0
    data_size: int = 1
    pipeline_size: int = 1
    computes_loss: bool = True
    """Only a pipeline's last stage does."""
    replays_experts: bool = False
    expert_layers: tuple[int, ...] | None = None
    """Which of the layers in a record of experts this worker holds. None: all."""
    prefix_overhead: int | None = None
    """What holding a prefix across micro-batches costs, in tokens. None: it cannot."""
    uses_sampling_masks: bool = False


MASKED_ROLES = ("policy", "reference")
"""They are scored over the tokens that the sampler could draw, so their KL is 0 while their weights are equal.

A teacher is scored over all, as it has to be where an engine serves it.
"""


class SegmentInput(NamedTuple):
    """What a forward pass reads of a `Segment`."""

    token_ids: NDArray[np.int32]
    loss_mask: NDArray[np.bool_]
    experts: Experts | None = None
    images: Images = ()
    sampling_masks: SamplingMasks | None = None


# Every worker takes part in every round's collectives. One that has no trajectory computes this, and drops the result.
FILLER = SegmentInput(np.array([3, 4], np.int32), np.array([False, True]))


@dataclass(frozen=True)
class MicroBatch:
    """Whole trajectories for one forward pass or, with no `rows`, the filler."""

    rows: list[int] = field(default_factory=list)
    """Which of the pass's trajectories these are."""
    sampled_counts: list[int] = field(default_factory=list)
    inputs: list[SegmentInput] = field(default_factory=lambda: [FILLER])
    prefixes: list[tuple[int, int]] = field(default_factory=lambda: [(0, 0)])
    """As `Lengths.prefixes` returns them."""
    loss: Loss | None = None
    """On these rows alone."""

    @property
    def needs_entropy(self) -> bool:
        return self.loss is not None and self.loss.needs_entropy

    def segments(self) -> list[Segment]:
        """Without the sampler's log-probs and versions, which a model does not read."""
        return [
            Segment(ids, loss_mask, np.zeros_like(ids), np.zeros_like(ids), None, experts, images, masks)
            for ids, loss_mask, experts, images, masks in self.inputs
        ]


class HeldPrefix(NamedTuple):
    """A prefix that a share's micro-batches from `start` up to `stop` continue. It is the context of `batch`."""

    batch: MicroBatch
    start: int
    stop: int


@dataclass(frozen=True)
class Share:
    """One worker's share of a pass. All workers get the same number of micro-batches."""

    micro_batches: list[MicroBatch]
    weight: float
    """Multiplies the gradient."""
    pass_tokens: int
    """How many sampled tokens the whole pass has."""
    held: list[HeldPrefix] = field(default_factory=list)
    """They span the first micro-batches, and the same ones for all workers."""

    def stretches(self) -> Iterator[tuple[MicroBatch | None, list[MicroBatch]]]:
        """Each held prefix with the micro-batches that continue it, and then the rest."""
        for batch, start, stop in self.held:
            yield batch, self.micro_batches[start:stop]
        if rest := self.micro_batches[self.held[-1].stop if self.held else 0 :]:
            yield None, rest


@dataclass
class ShareResult:
    """What a worker found for its share. Of the workers that divide a micro-batch, only one reports it."""

    scores: dict[int, NDArray[np.float32]] = field(default_factory=dict)
    """By row."""
    metrics: Counter[str] = field(default_factory=Counter)
    metric_tokens: Counter[str] = field(default_factory=Counter)
    """For each metric, the sampled tokens of the micro-batches that had it."""


def run_pass(
    specs: Sequence[InputSpec],
    run: Callable[[list[Share]], list[ShareResult]],
    trajectories: Sequence[Trajectory],
    loss: Loss | None = None,
    weight: float = 1.0,
) -> PassResult:
    """`specs` has an entry for each worker. `run` gives each worker its share, and returns their results."""
    counts = [trajectory.sampled_count for trajectory in trajectories]
    return _join(run(_divide(specs, trajectories, counts, loss, weight)), counts)


def _divide(
    specs: Sequence[InputSpec], trajectories: Sequence[Trajectory], counts: list[int], loss: Loss | None, weight: float
) -> list[Share]:
    model = specs[0]
    lengths = Lengths(trajectories, model.packing, model.replays_experts)
    # A round has a micro-batch for each pipeline worker too, as the interleaved schedule requires.
    workers = model.data_size * model.pipeline_size
    plan = Planner(trajectories, lengths, model.token_budget, workers, model.prefix_overhead).plan()

    def micro_batch(spec: InputSpec, rows: list[int]) -> MicroBatch:
        inputs = [_input_of(segment, spec) for row in rows for segment in trajectories[row].segments]
        own_loss = loss.take(rows) if loss is not None and spec.computes_loss else None
        return MicroBatch(rows, [counts[row] for row in rows], inputs, lengths.prefixes(rows), own_loss)

    def prefix_batch(spec: InputSpec, prefix: Prefix) -> MicroBatch:
        whole, length = _input_of(trajectories[prefix.row].segments[0], spec), prefix.length
        # It scores the next token and drops that, as the filler does: FSDP needs a gradient for the head every time.
        experts = None if whole.experts is None else whole.experts[: length + 1]
        own = SegmentInput(whole.token_ids[: length + 1], np.arange(length + 1) == length, experts, whole.images)
        return MicroBatch(inputs=[own])

    def share(spec: InputSpec) -> Share:
        own: list[list[int]] = []
        held = []
        for stretch in plan:
            start = len(own)
            own += [rows for batches in stretch.rounds for rows in batches[spec.data_rank :: spec.data_size]]
            if stretch.prefixes:
                prefix = stretch.prefixes[spec.data_rank]
                held.append(HeldPrefix(prefix_batch(spec, prefix) if prefix else MicroBatch(), start, len(own)))
        return Share([micro_batch(spec, rows) if rows else MicroBatch() for rows in own], weight, sum(counts), held)

    shares = {spec: share(spec) for spec in set(specs)}
    return [shares[spec] for spec in specs]


def _input_of(segment: Segment, spec: InputSpec) -> SegmentInput:
    experts = segment.experts if spec.replays_experts and spec.expert_layers != () else None
    if experts is not None and spec.expert_layers and len(spec.expert_layers) < experts.shape[1]:
        experts = experts.take(spec.expert_layers, axis=1)
    masks = segment.sampling_masks if spec.uses_sampling_masks else None
    return SegmentInput(segment.token_ids, segment.loss_mask, experts, segment.images, masks)


def _join(results: list[ShareResult], counts: list[int]) -> PassResult:
    scores, total = np.zeros((len(counts), max(counts, default=0)), np.float32), ShareResult()
    for result in results:
        total.metrics.update(result.metrics)
        total.metric_tokens.update(result.metric_tokens)
        for row, own in result.scores.items():
            scores[row, : len(own)] = own
    # A metric's shares are of a mean over the whole pass. Where some micro-batches lack it, the others stand for them.
    metrics = {name: value * (sum(counts) / total.metric_tokens[name]) for name, value in total.metrics.items()}
    return PassResult(metrics, torch.from_numpy(scores))
