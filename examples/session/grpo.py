"""GRPO as a loop of one's own, on the quick start's task: the largest or smallest of three numbers.

    python examples/session/grpo.py [key=value ...]

Settings alone move it to other hardware: `trainer.workers=2 rollout.engine=vllm`, or `trainer.backend=megatron`.
"""

import sys

import numpy as np

import rlgym
import rltrain

SETTINGS = {
    "model": {"path": "HuggingFaceTB/SmolLM2-135M-Instruct", "freeze_embeddings": True},
    "rollout": {"max_new_tokens": 4},
    "optim": {"lr": 2e-5, "betas": [0.7, 0.99], "schedule": "linear", "warmup_steps": 5},
    "trainer": {"steps": 60},
}
PROMPTS_PER_STEP, GROUP_SIZE = 8, 32


def roll_out(session: rltrain.Session, rows: list[dict], **sampling: float) -> tuple[list, np.ndarray]:
    """For each row, its trajectories and their rewards."""
    groups = session.sample([row["prompt"] for row in rows], **sampling)
    pairs = zip(rows, groups, strict=True)
    return groups, np.array([[t.response.strip() == row["answer"] for t in group] for row, group in pairs], float)


def train(session: rltrain.Session, train_rows: list[dict], test_rows: list[dict]) -> tuple[float, float]:
    before = roll_out(session, test_rows, temperature=0)[1].mean()
    for step in range(session.config.trainer.steps):
        rows = train_rows[step * PROMPTS_PER_STEP :][:PROMPTS_PER_STEP]
        groups, rewards = roll_out(session, rows, n=GROUP_SIZE)
        # GRPO's advantage: how much better a response is than the others to the same prompt.
        advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + 1e-6)

        session.forward_backward([t for group in groups for t in group], advantages.flatten(), loss="ppo")
        metrics = session.optim_step()
        print(f"step {step + 1}  reward {rewards.mean():.3f}  grad_norm {metrics['grad_norm']:.3g}")
    after = roll_out(session, test_rows, temperature=0)[1].mean()
    print(f"Held-out accuracy: {before:.3f} before, {after:.3f} after")
    return before, after


if __name__ == "__main__":
    env = rlgym.make("compare")
    with rltrain.Session(SETTINGS, sys.argv[1:]) as session:
        train(session, list(env.tasks("train")), list(env.tasks("test")))
        session.export("runs/own-grpo/model")
