"""Times the rollout of episodes with few turns, and with ten times as many.

    uv run python benchmarks/turns.py [--model NAME] [--turns 4] [--episodes 8] [key=value ...]

Every turn is a question of about 20 tokens and a response of up to 16. Each run is one step of `rollout.only`.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path
from typing import Any

MODEL, RESPONSE_TOKENS, TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 20


async def converse(policy: Any, seed: int, turns: int) -> float:
    draw, messages = random.Random(seed), []
    for _ in range(turns):
        messages.append({"role": "user", "content": f"Explain {draw.randrange(100)} + {draw.randrange(100)}."})
        messages.append((await policy.chat(messages)).message)
    return 1.0


def reward(response: str) -> float:
    return 0.0


def play(model: str, episodes: int, turns: int, overrides: list[str]) -> tuple[float, int, int]:
    """The rollout's seconds, how many tokens it sampled, and its longest context."""
    import rltrain
    from rltrain.config.load import load_config
    from rltrain.runs import rollout_files

    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "data.jsonl")
        data.write_text("".join(json.dumps({"prompt": f"Episode {number}"}) + "\n" for number in range(episodes)))
        rollout = {"only": True, "prompts_per_step": episodes, "group_size": 1, "max_new_tokens": RESPONSE_TOKENS}
        settings = {
            "model.path": model,
            "data.train": str(data),
            "reward.function": f"{__file__}:reward",
            "agent.max_turns": turns,
            "rollout": rollout | {"engine": "torch", "function": f"{__file__}:converse", "args": {"turns": turns}},
            "trainer.steps": 1,
            "run.dir": Path(folder, "run"),
        }
        run = rltrain.train(load_config(settings, overrides))
        played = rollout_files.read(rollout_files.path_for(run / "rollouts", 1))
        seconds = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["time/rollout"]
    assert all(trajectory.turns == turns and not trajectory.failure for trajectory in played)
    longest = max(len(segment.token_ids) for trajectory in played for segment in trajectory.segments)
    return seconds, sum(trajectory.sampled_count for trajectory in played), longest


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--turns", default=4, type=int)
    parser.add_argument("--episodes", default=8, type=int)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    given = parser.parse_args()
    play(given.model, given.episodes, 2, given.overrides)  # Else the short run would pay for first calls.
    runs = {
        turns: play(given.model, given.episodes, turns, given.overrides) for turns in (given.turns, 10 * given.turns)
    }
    print(f"\n{given.episodes} episodes on {given.model}.\n")
    print("| Turns | Sampled tokens | Longest context | Seconds |\n|---|---|---|---|")
    for turns, (seconds, sampled, longest) in runs.items():
        print(f"| {turns} | {sampled:,} | {longest:,} | {seconds:.2f} |")
    few, many = (seconds for seconds, *_ in runs.values())
    print(f"\nTen times the turns cost {many / few:.1f} times the sampling. The target is at most {TARGET}.")


if __name__ == "__main__":
    main()
