"""A curriculum that follows the success rate: the lists grow whenever the model has mastered their length.

python examples/session/curriculum.py [key=value ...]
"""

import random
import sys
from collections.abc import Callable

import numpy as np

import rltrain

SETTINGS = {
    "model": {"path": "HuggingFaceTB/SmolLM2-135M-Instruct", "freeze_embeddings": True},
    "rollout": {"max_new_tokens": 3},
    "optim": {"lr": 2e-5, "betas": [0.7, 0.99], "warmup_steps": 3},
    "trainer": {"steps": 30},
}
MASTERED = 0.8


def problem(length: int) -> tuple[list[dict], str]:
    """A prompt that asks for the largest of so many digits, after one solved example, and its answer."""
    digits = random.choices(range(10), k=length)
    turns = [("user", "max(4, 8, 2)"), ("assistant", "8"), ("user", f"max({', '.join(map(str, digits))})")]
    return [{"role": role, "content": text} for role, text in turns], str(max(digits))


def train(session: rltrain.Session, problem: Callable = problem, level: int = 2) -> list[tuple[int, float]]:
    """Returns each step's level and success rate."""
    history = []
    for step in range(1, session.config.trainer.steps + 1):
        prompts, answers = zip(*(problem(level) for _ in range(8)), strict=True)
        groups = session.sample(prompts, n=16)
        pairs = zip(groups, answers, strict=True)
        rewards = np.array([[t.response.strip() == answer for t in group] for group, answer in pairs], float)

        advantages = rewards - rewards.mean(1, keepdims=True)
        session.forward_backward([t for group in groups for t in group], advantages.flatten())
        session.optim_step()

        history.append((level, rewards.mean()))
        print(f"step {step}  level {level}  success {rewards.mean():.2f}")
        if rewards.mean() >= MASTERED:
            level += 1
    return history


if __name__ == "__main__":
    random.seed(0)
    with rltrain.Session(SETTINGS, sys.argv[1:]) as session:
        train(session)
