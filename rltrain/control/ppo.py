"""Proximal policy optimisation (arXiv:1707.06347): collect a rollout, estimate advantages, update each team."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rlgym.control.env import Step
from rlgym.trees import Tree, map_leaves
from rltrain.algorithms.control import Turns, composite_ppo, gae, running_returns
from rltrain.config.control import ControlConfig
from rltrain.config.control.sections import ControlAlgorithmConfig, ControlModelConfig
from rltrain.control.algorithm import Algorithm
from rltrain.control.networks import Encoder, mlp
from rltrain.control.normalization import RunningMeanStd
from rltrain.control.optimizer import Optimizer
from rltrain.control.policy import ByHead, check_head_names
from rltrain.control.stream import Stream
from rltrain.control.teams import Team, Teams
from rltrain.errors import RunStoppedError
from rltrain.types import Metrics

_METRICS = ("loss/policy", "loss/value", "grad_norm", "entropy", "clip_fraction", "approx_kl")


class Ppo(Algorithm):
    """PPO, with a policy and a critic for each team of agents."""

    def __init__(self, config: ControlConfig, stream: Stream, device: torch.device, scratch: Path) -> None:
        self._stream, self._steps = stream, config.rollout.steps_per_env
        self.observation_space, self.action_space = stream.env.observation_space, stream.env.action_space
        self.policy = self._teams = Teams(stream.env, config.model)
        if isinstance(config.algorithm.entropy_coef, dict):
            check_head_names("algorithm.entropy_coef", config.algorithm.entropy_coef, self._teams.head_names)
        config.algorithm.check_heads(max(len(team.policy.names) for team in self._teams.all))
        self._learners = [Learner(team, config.model, config.algorithm) for team in self._teams.all]
        self.networks = nn.ModuleList(self._learners).to(device)
        self.optimizers = {str(i): Optimizer(one.parameters(), config.optim) for i, one in enumerate(self._learners)}

    def step(self) -> Metrics:
        steps, choices = self._collect()
        results = []
        for i, learner in enumerate(self._learners):
            if batch := learner.estimate(steps, [chosen[i] for chosen in choices]):
                results.append((len(batch.returns), learner.update(batch, self.optimizers[str(i)])))
        heads = [f"entropy/{name}" for name in self._teams.head_names if len(self._teams.head_names) > 1]
        metrics: Metrics = {}
        for key in (*_METRICS, "critic/value", "critic/explained_variance", *heads):
            known = [(own[key], count) for count, own in results if key in own]
            metrics[key] = fmean(*zip(*known, strict=True)) if known else None
        return metrics

    @torch.inference_mode()
    def _collect(self) -> tuple[list[Step], list[list[ByHead]]]:
        """Only samples, and reads nothing back from a GPU. Values and log-probs come later, in batches."""
        stream, teams = self._stream, self._teams
        for learner in self._learners:
            learner.observe_images(stream.current)
        act, steps, choices = teams.sampler(self._steps, stream.env.num_envs), [stream.current], []
        for _ in range(self._steps):
            action, chosen = act(steps[-1].observation)
            choices.append(chosen)
            try:
                steps.append(stream.step(action))
            except RunStoppedError:  # Perhaps it refused an action because its mask left no legal one.
                for team, own in zip(teams.all, chosen, strict=True):
                    team.check_masks(team.view(steps[-1].observation), own, team.own(steps[-1].active[None]))
                raise
        return steps, choices


class TeamBatch(NamedTuple):
    """A team's complete actions, a row each."""

    seen: Tree
    choices: ByHead
    values: Tensor
    returns: Tensor


class Learner(nn.Module):
    """A team with its critic. An ordinary critic shares the policy's encoder, and so its convolutions."""

    def __init__(self, team: Team, model: ControlModelConfig, algorithm: ControlAlgorithmConfig) -> None:
        super().__init__()
        self.team, self.config = team, algorithm
        self.central = Encoder(team.central_space, model) if model.central_critic else None
        self.critic = mlp((self.central or team.policy.encoder).width, 1, model, gain=1.0)
        self.returns = RunningMeanStd() if algorithm.normalize_rewards else None
        coef, names = algorithm.entropy_coef, team.policy.names
        coefs = [coef.get(name, 0.0) if isinstance(coef, dict) else coef for name in names]
        self.entropy_coefs = nn.Buffer(torch.tensor(coefs), persistent=False) if any(coefs) else None
        self._return_so_far = torch.zeros(())
        self._waiting: Tree = None
        """The actions whose turns outlasted the last rollout, as one more step in front of the next."""

    def observe_images(self, step: Step) -> None:
        """Before a rollout, so that even the first has their range."""
        for encoder in filter(None, [self.team.policy.encoder, self.central]):
            if encoder.pictures:
                rows = self.team.own(step.active[None]).flatten().nonzero().flatten()
                encoder.observe_images(_rows(self._view([step.observation]), rows))

    @torch.no_grad()
    def estimate(self, steps: list[Step], chosen: list[ByHead]) -> TeamBatch | None:
        """`steps` starts with the one before the rollout. None if no action is complete."""
        team, config = self.team, self.config
        seen, choices = self._view([step.observation for step in steps]), _joined(chosen)
        _, rewards, terminated, truncated, _, active = zip(*steps, strict=True)
        reward = team.own(torch.stack(rewards[1:]))
        turns = Turns(*(team.own(torch.stack(flags)) for flags in (active, terminated[1:], truncated[1:])))
        width = reward.shape[1]
        team.check_masks(_rows(seen, slice(-width)), choices, turns.active[:-1])
        if self._waiting is not None:
            seen, choices, reward, flags = _joined([self._waiting, (seen, choices, reward, tuple(turns))])
            turns = Turns(*flags)
        complete = turns.complete()
        self._keep_waiting(seen, choices, reward, turns, complete)

        values = self._values(seen).view(-1, width)
        following = values[1:].clone()
        if cut := turns.truncated.any(1).nonzero().flatten().tolist():
            finals = self._values(self._view([steps[t - len(reward)].final_observation for t in cut]))
            following[cut] = finals.view(-1, width).where(turns.truncated[cut], following[cut])
        if self.returns is not None:
            so_far, self._return_so_far = running_returns(reward, self._return_so_far, turns, config.gamma)
            self.returns.observe(so_far[complete])
            reward = self.returns.rescale(reward)
        returns = values[:-1] + gae(reward, values[:-1], following, turns, config.gamma, config.gae_lambda)
        rows = complete.flatten().nonzero().flatten()
        return TeamBatch(*_rows((seen, choices, values.flatten(), returns.flatten()), rows)) if len(rows) else None

    def _view(self, observations: list[Tree]) -> Tree:
        return self.team.view(_joined(observations), central=self.central is not None)

    def _values(self, seen: Tree) -> Tensor:
        encoder = self.central or self.team.policy.encoder
        pieces = zip(*(part.split(self.config.minibatch_size) for part in encoder.prepare(seen)), strict=True)
        return torch.cat([self.critic(encoder.embed(piece)) for piece in pieces]).flatten()

    def _keep_waiting(self, seen: Tree, choices: ByHead, reward: Tensor, turns: Turns, complete: Tensor) -> None:
        waits, when = (turns.active[:-1] & ~complete).max(0)
        self._waiting = None
        if waits.any():
            rows = when * len(waits) + torch.arange(len(waits), device=waits.device)
            so_far, never = turns.total(reward).flatten()[rows].where(waits, 0), torch.zeros_like(waits[None])
            self._waiting = (*_rows((seen, choices), rows), so_far[None], (waits[None], never, never))

    def update(self, batch: TeamBatch, optimizer: Optimizer) -> dict[str, float]:
        policy, config, size = self.team.policy, self.config, len(batch.returns)
        pieces, device = math.ceil(size / config.minibatch_size), batch.values.device
        on, advantages = policy.heads_on(batch.choices), batch.returns - batch.values
        data: Tree = {
            "inputs": policy.encoder.prepare(batch.seen),
            "central": self.central.prepare(batch.seen) if self.central else (),
            "masks": policy.masks(batch.seen),
            "choices": batch.choices,
            "advantages": advantages,
            "returns": batch.returns[:, None],
        } | ({"on": on} if config.ratio == "per_head" else {})
        with torch.no_grad():
            parts = (_rows(data, rows) for rows in torch.arange(size, device=device).tensor_split(pieces))
            scores = [policy.score(policy.encoder.embed(p["inputs"]), p["masks"], p["choices"]) for p in parts]
            data["old"], entropies = _joined(scores)
        records = [
            self._descend(_rows(data, rows), optimizer)
            for _ in range(config.update_epochs)
            for rows in torch.randperm(size, device=device).tensor_split(pieces)
        ]
        # Only now, so that the update saw observations exactly as sampling did.
        policy.encoder.observe(batch.seen)
        if self.central:
            self.central.observe(batch.seen)

        losses, log_ratios, clipped = _joined(records)
        log_ratios, ratios = log_ratios.sum(1), on.sum().item() if "on" in data else size
        policy_loss, value_loss, norm = losses.view(-1, 3).mean(0).tolist()
        by_head = dict(zip([f"entropy/{name}" for name in policy.names], entropies.mean(0).tolist(), strict=True))
        metrics = by_head | {
            "loss/policy": policy_loss,
            "loss/value": value_loss,
            "grad_norm": norm,
            "entropy": sum(by_head.values()),
            "clip_fraction": clipped.sum().item() / (ratios * config.update_epochs),
            "approx_kl": (log_ratios.expm1() - log_ratios).mean().item(),
            "critic/value": batch.values.mean().item(),
        }
        if variance := batch.returns.var(correction=0).item():
            metrics["critic/explained_variance"] = 1 - advantages.var(correction=0).item() / variance
        return metrics

    def _descend(self, rows: Tree, optimizer: Optimizer) -> tuple[Tensor, Tensor, Tensor]:
        """One optimizer step. Returns both losses with the gradient's norm, the log-ratios, and which were clipped."""
        policy, config, coefs, advantages = self.team.policy, self.config, self.entropy_coefs, rows["advantages"]
        if config.normalize and len(advantages) > 1:  # To a mean of 0 and a variance of 1, in one call.
            advantages = torch.layer_norm(advantages, advantages.shape, eps=1e-12)
        features = policy.encoder.embed(rows["inputs"])
        logprobs, entropies = policy.score(features, rows["masks"], rows["choices"], with_entropy=coefs is not None)
        log_ratios, advantages = logprobs - rows["old"], advantages[:, None]
        if config.ratio == "per_head":
            advantages = advantages * rows["on"]
        elif len(policy.names) > 1:
            log_ratios = log_ratios.sum(1, keepdim=True)
        policy_loss, clipped = composite_ppo(log_ratios, advantages, config.clip)
        values = self.critic(self.central.embed(rows["central"]) if self.central else features)
        value_loss = nn.functional.mse_loss(values, rows["returns"])
        loss = policy_loss.add(value_loss, alpha=config.value_coef)
        if entropies is not None and coefs is not None:
            loss = loss - entropies.mean(0) @ coefs
        norm = optimizer.step(loss)
        return torch.stack([policy_loss.detach(), value_loss.detach(), norm]), log_ratios.detach(), clipped


def _joined(trees: Sequence[Tree]) -> Tree:
    return map_leaves(lambda *leaves: torch.cat(leaves), *trees)


def _rows(tree: Tree, rows: Tensor | slice) -> Tree:
    return map_leaves(lambda leaf: leaf[rows] if isinstance(rows, slice) else leaf.index_select(0, rows), tree)
