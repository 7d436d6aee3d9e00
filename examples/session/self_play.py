"""Self-play with two sessions, and a reward for each side: one model sets problems, and the other solves them.

    python examples/session/self_play.py [key=value ...]

The solver earns 1 for the right response. The setter earns most for a problem that is solved half the time.
"""

import re
import sys

import numpy as np

import rltrain

SETTINGS = {
    "model": {"path": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora": {"rank": 8}},
    "optim": {"lr": 3e-4},
    "trainer": {"steps": 15},
}
PROBLEMS, ATTEMPTS = 16, 8


def chat(*turns: str) -> list[dict]:
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]


def update(session: rltrain.Session, groups: list[list[rltrain.Trajectory]], rewards: np.ndarray) -> None:
    advantages = rewards - rewards.mean(1, keepdims=True)
    session.forward_backward([t for group in groups for t in group], advantages.flatten())
    session.optim_step()


def play(setter: rltrain.Session, solver: rltrain.Session) -> tuple[float, float]:
    """One round. Returns each side's mean reward."""
    ask = "Name some digits."
    [problems] = setter.sample([chat(ask, "4, 8, 2", ask, "7, 1", ask)], n=PROBLEMS, max_new_tokens=12)
    digits = [re.findall(r"\d", problem.response) for problem in problems]
    questions = [chat("max(4, 8, 2)", "8", f"max({', '.join(own)})") for own in digits]
    attempts = solver.sample(questions, n=ATTEMPTS, max_new_tokens=2)

    pairs = zip(attempts, digits, strict=True)
    solved = np.array([[t.response.strip() == max(own, default=None) for t in group] for group, own in pairs], float)
    rate = solved.mean(1)
    challenge = 4 * rate * (1 - rate)
    update(solver, attempts, solved)
    update(setter, [problems], challenge[None])
    return challenge.mean(), solved.mean()


if __name__ == "__main__":
    with rltrain.Session(SETTINGS, sys.argv[1:]) as setter, rltrain.Session(SETTINGS, sys.argv[1:]) as solver:
        for step in range(1, solver.config.trainer.steps + 1):
            print("step {}  setter {:.2f}  solver {:.2f}".format(step, *play(setter, solver)))
