"""`samples/step_N.json`: a few groups of each training step, as text for a person to read."""

import json
import math
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from rltrain.runs import atomic, turns
from rltrain.types import Trajectory

MAX_EPISODES, MAX_BYTES = 24, 100_000
"""Of one step. The episodes with its lowest and its highest reward are saved even if they alone take more."""
_UNSEEN = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
"""What JSON would leave as it is, though it steers a terminal or reorders a line."""


def path_for(run: Path, step: int) -> Path:
    return run / "samples" / f"step_{step}.json"


def mean_reward(rewards: Iterable[float | None]) -> float | None:
    scored = [reward for reward in rewards if reward is not None]
    return fmean(scored) if scored else None


def fair_order(rewards: Sequence[float | None], groups: Sequence[int], mean: float | None) -> list[int]:
    """The episodes' indices, in an order that can be cut anywhere without flattering a step whose mean is `mean`.

    The lowest reward, the highest and an unscored episode come first. After them, an episode above the mean comes only
    when the mean of those so far can bear it, and otherwise the lowest that is left.
    """
    scores = {index: reward for index, reward in enumerate(rewards) if reward is not None}
    unscored = deque(index for index in range(len(rewards)) if index not in scores)
    if not scores or mean is None:
        return list(unscored)
    members: defaultdict[int, list[float]] = defaultdict(list)
    for index, reward in scores.items():
        members[groups[index]].append(reward)
    rank = {group: (fmean(own), group) for group, own in members.items()}
    lowest, *others = sorted(scores, key=lambda index: (scores[index], rank[groups[index]]))
    order = [lowest, others.pop()] if others else [lowest]
    surplus, share_unscored = sum(scores[index] - mean for index in order), len(unscored) / len(rewards)
    below = deque(index for index in others if scores[index] <= mean)
    # From the worst groups, so that they stand beside the lowest rewards, which they were compared with.
    above = deque(sorted((index for index in others if scores[index] > mean), key=lambda index: rank[groups[index]]))
    taken_unscored = 0
    while below or above:
        if unscored and taken_unscored <= share_unscored * len(order):
            order.append(unscored.popleft())
            taken_unscored += 1
            continue
        bears = above and surplus + scores[above[0]] - mean <= 0
        order.append(above.popleft() if bears or not below else below.popleft())
        surplus += scores[order[-1]] - mean
    return [*order, *unscored]


def write(
    path: Path,
    trained: Sequence[Trajectory],
    advantages: Sequence[float] | None,
    rejected: Sequence[Sequence[Trajectory]],
    decode: turns.Decode,
) -> None:
    """`advantages` has an entry for each of `trained` that has a reward. `rejected` are the groups a filter dropped."""
    first_rejected = max((trajectory.group for trajectory in trained), default=-1) + 1
    episodes = [*trained, *(trajectory for group in rejected for trajectory in group)]
    groups = [t.group for t in trained] + [n for n, group in enumerate(rejected, first_rejected) for _ in group]
    rewards = [trajectory.reward for trajectory in episodes]
    scored = [index for index, reward in enumerate(rewards) if reward is not None]
    advantage = dict(zip(scored, advantages or (), strict=False))

    saved: dict[int, dict[str, Any]] = {}
    size = 0
    for count, index in enumerate(_choose(rewards, groups)[:MAX_EPISODES]):
        trajectory, number = episodes[index], groups[index]
        transcript = turns.shortened(turns.of(trajectory, decode))
        heading = {"group": number, "row": trajectory.row, "rejected": number >= first_rejected}
        group = saved.get(number) or {**heading, "prompt": transcript[0]["text"], "episodes": []}
        episode = _describe(trajectory, advantage.get(index), transcript, group["prompt"])
        size += len(_text([episode] if number in saved else [episode, group]).encode())
        if size > MAX_BYTES and count > 1:
            break
        saved.setdefault(number, group)["episodes"].append(episode)
    whole = {"episodes": len(episodes), "unscored": rewards.count(None), "mean_reward": mean_reward(rewards)}
    atomic.write_text(path, _text({"whole_step": whole, "groups": list(saved.values())}) + "\n")


def read(path: Path) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The figures of the whole step, and the saved episodes, each with its `turns` and what its group says."""
    content, episodes = json.loads(path.read_bytes()), []
    for group in content["groups"]:
        heading = {name: group[name] for name in ("group", "row", "rejected")}
        for episode in group["episodes"]:
            transcript = [
                {"role": "prompt", "text": group["prompt"]},
                {"role": "policy", "text": episode.pop("response", "")},
            ]
            episodes.append({**heading, "turns": transcript, **episode})
    return content["whole_step"], episodes


def _choose(rewards: Sequence[float | None], groups: Sequence[int]) -> list[int]:
    """The episodes of the groups with the lowest reward, the highest and an unscored episode, and of a middling one."""
    members: defaultdict[int, list[int]] = defaultdict(list)
    for index, group in enumerate(groups):
        members[group].append(index)
    means = {group: mean_reward(rewards[index] for index in own) for group, own in members.items()}
    ranked = sorted(members, key=lambda group: -math.inf if (mean := means[group]) is None else mean)
    mean = mean_reward(rewards)
    lowest_and_highest = fair_order(rewards, groups, mean)[:2]
    unscored = [index for index, reward in enumerate(rewards) if reward is None][:1]
    chosen = {ranked[(len(ranked) - 1) // 2], *(groups[index] for index in lowest_and_highest + unscored)}
    chosen.update([group for group in ranked if group not in chosen][: max(0, 3 - len(chosen))])
    indices = [index for group in sorted(chosen) for index in members[group]]
    return [indices[place] for place in fair_order([rewards[i] for i in indices], [groups[i] for i in indices], mean)]


def _describe(
    trajectory: Trajectory, advantage: float | None, transcript: list[turns.Turn], prompt: str
) -> dict[str, Any]:
    optional = {"advantage": advantage, "failure": trajectory.failure, "parts": trajectory.reward_parts or None}
    is_one_response = len(transcript) == 2 and transcript[0]["text"] == prompt
    return {
        "reward": trajectory.reward,
        **{name: value for name, value in optional.items() if value is not None},
        "stop_reason": trajectory.stop_reason,
        "tokens": trajectory.sampled_count,
        **({"response": transcript[1]["text"]} if is_one_response else {"turns": transcript}),
    }


def _text(value: object) -> str:
    return _UNSEEN.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, ensure_ascii=False, indent=1))
