"""The forward pass, in micro-batches that are dealt out among the workers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from rltrain.backends.batching import balanced_rounds, token_budget
from rltrain.backends.fsdp.optimizer import local
from rltrain.backends.fsdp.shard_group import FsdpShardGroup, Root, ShardGroup
from rltrain.backends.protocol import Compute, Outputs
from rltrain.backends.results import FILLER, WorkerResult, members_of, outputs_of
from rltrain.config.schema.model import ModelConfig
from rltrain.errors import InputError
from rltrain.models.capabilities import choose_forward, watch_routers
from rltrain.models.cpu_offload import CpuOffload
from rltrain.models.loading import load_network
from rltrain.models.lora import add_lora
from rltrain.models.network import Network
from rltrain.models.on_policy import use_fp32_head
from rltrain.types import Segment, Trajectory


class FsdpScorer:
    """Every worker of the team gets the same calls, and returns the same results."""

    def __init__(
        self, network: Network, compute: Compute, team: ShardGroup, value_head: nn.Linear | None = None
    ) -> None:
        self.network, self._compute, self._team, self._value_head = network, compute, team, value_head
        self._root, self._offload = Root(network.model, value_head), CpuOffload()

    @staticmethod
    def frozen(
        role: str, path: str, config: ModelConfig, compute: Compute, team: ShardGroup | None = None
    ) -> "FsdpScorer":
        """The model as a run starts from it."""
        team = team or ShardGroup()
        network = load_for(team, path, config, compute, trained=False)
        if config.lora.init:
            add_lora(network, config.lora, seed=0)
        network.model.requires_grad_(False)
        scorer = FsdpScorer(network, compute, team)
        scorer._prepare(config, role)
        return scorer

    def _prepare(self, config: ModelConfig, role: str) -> None:
        network, team = self.network, self._team
        if isinstance(team, FsdpShardGroup):
            team.divide(self._root)
        with self._working(), torch.no_grad():
            self._root(partial(choose_forward, network, config, role))
            if self._compute.routing_replay and role == "policy":
                self._root(partial(watch_routers, network))
            # A path that fails inside a layer leaves FSDP unable to reshard that layer until a whole pass has run.
            self._root(partial(self._flat_scores, FILLER.segments, False))
        if team.sequence_group is not None and not network.packed:
            raise InputError(f"trainer.parallel.cp needs the tuned path, and the {role} takes the plain one.")
        network.sequence_group = team.sequence_group
        if network.vision_encoder:
            network.vision_encoder.always_runs = isinstance(team, FsdpShardGroup)
        self._shards = [local(parameter) for parameter in self._root.parameters()]
        if self._compute.on_policy and self._compute.dtype != torch.float32 and self._value_head is None:
            use_fp32_head(network)

    @torch.no_grad()
    def score(self, trajectories: Sequence[Trajectory], replay: bool = True) -> Tensor:
        tally = WorkerResult.of(trajectories, self._team.reports)
        with self._working(), self.network.replaying() if replay else nullcontext():
            for outputs, _ in self._forward(trajectories, with_entropy=False):
                tally.place(outputs)
        self._team.add_up(tally.scores)
        return tally.scores

    def rest(self) -> None:
        self._offload.offload(tensor for tensor in self._tensors() if tensor.is_cuda)

    def _tensors(self) -> list[Tensor]:
        return self._shards

    @contextmanager
    def _working(self, needed: list[Tensor] | None = None) -> Iterator[None]:
        self._offload.restore(needed)
        yield
        self._team.release(self._root)

    def _forward(self, trajectories: Sequence[Trajectory], with_entropy: bool) -> Iterator[tuple[Outputs, bool]]:
        """This worker's outputs for each round, and whether the round is the last. A filler's have no indices."""
        budget, team = token_budget(self._compute), self._team
        rounds = balanced_rounds(trajectories, budget * team.size // team.lanes, self.network.cost, team.lanes)
        for shares in rounds:
            members = members_of(trajectories, shares[team.lane])
            segments = [segment for trajectory in members for segment in trajectory.segments]
            scores, entropy = self._root(partial(self._flat_scores, segments, with_entropy))
            yield outputs_of(shares[team.lane], members, scores, entropy), shares is rounds[-1]

    def _flat_scores(self, segments: Sequence[Segment], with_entropy: bool) -> tuple[Tensor, Tensor | None]:
        if self._value_head is None:
            scores, entropy = self.network.logprobs(segments, self._compute.temperature, with_entropy)
        else:
            scores, entropy = self.network.values(segments, self._value_head), None
        return scores.clone(), entropy  # FSDP warns if its root returns a view.


class AdapterOff:
    """The reference of a LoRA run: the policy's own base weights."""

    def __init__(self, policy: FsdpScorer) -> None:
        self._policy = policy

    def score(self, trajectories: Sequence[Trajectory]) -> Tensor:
        with self._policy.network.adapter.disable_adapter():
            return self._policy.score(trajectories, replay=False)

    def rest(self) -> None:
        self._policy.rest()


def load_for(team: ShardGroup, path: str, config: ModelConfig, compute: Compute, trained: bool) -> Network:
    if isinstance(team, FsdpShardGroup):
        dtype = torch.float32 if compute.dtype == torch.float32 else None
        return load_network(path, config, torch.device("cpu"), dtype)
    # Weights that will be trained load in fp32, so that their masters keep every bit of the file.
    return load_network(path, config, compute.device, torch.float32 if trained else compute.dtype)
