"""Times many multi-turn episodes with uneven waits, against the least time that they could take.

    uv run python benchmarks/episodes.py [--engine torch|vllm] [--waits uniform|exponential] [key=value ...]

A first run has no waits, and gives the pure sampling time. The same episodes then wait after each answer, scaled so
that the longest one's waits add up to that time, and to three times as much. Each run is one step of `rollout.only`.
"""

import argparse
import asyncio
import json
import random
import string
import tempfile
from itertools import zip_longest
from pathlib import Path

from rlgym import Task, TextEnv
from rlgym.text.env import Message

TURNS, TARGET = 8, 1.3
# A random model draws each token about equally often. So an answer has 16 on average, and a few have over 100.
TOKENS = ["<end>", *string.ascii_lowercase[:15]]


class Waiting(TextEnv):
    """Stands for a slow tool."""

    async def reply(self, transcript: list[Message], task: Task) -> str | None:
        answers = sum(message["role"] == "assistant" for message in transcript)
        if answers == TURNS:
            return None
        await asyncio.sleep(task.row["waits"][answers - 1])
        return "abc"

    def score(self, response: str, task: Task) -> float:
        return float(len(response))


def make_model(folder: Path) -> None:
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    from rltrain.models.downloads import quiet_transformers

    letters = Tokenizer(models.WordLevel({token: i for i, token in enumerate(TOKENS)}, unk_token="a"))
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    template = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="<end>", chat_template=template).save_pretrained(folder)
    torch.manual_seed(0)
    shape = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 4}
    ids = {"vocab_size": len(TOKENS), "bos_token_id": None, "eos_token_id": 0}
    with quiet_transformers():
        AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **shape, **ids)).save_pretrained(folder)


def play(folder: Path, waits: list[list[float]], engine: str, overrides: list[str]) -> tuple[float, list[list[float]]]:
    """The time from the first request to the last reward, and the waits that each episode got to."""
    import rltrain
    from rltrain.config.load import load_config
    from rltrain.runs import rollout_files

    draw, own = random.Random(0), Path(tempfile.mkdtemp(dir=folder))
    rows = [{"prompt": "".join(draw.choices(TOKENS[1:], k=16)), "waits": row} for row in waits]
    (own / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    rollout = {"engine": engine, "only": True, "prompts_per_step": len(rows), "group_size": 1, "max_new_tokens": 256}
    settings = {
        "model.path": str(folder / "model"),
        "data.train": str(own / "data.jsonl"),
        "env.id": f"{__file__}:Waiting",
        "agent.max_turns": TURNS,
        "rollout": rollout,
        "trainer.steps": 1,
        "run.dir": own / "run",
    }
    run = rltrain.train(load_config(settings, overrides))
    played = rollout_files.read(rollout_files.path_for(run / "rollouts", 1))
    assert not any(trajectory.failure for trajectory in played)
    seconds = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["time/rollout"]
    return seconds, [waits[trajectory.row][: trajectory.turns - 1] for trajectory in played]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--engine", default="torch", choices=["torch", "vllm"])
    parser.add_argument("--waits", default="uniform", choices=["uniform", "exponential"])
    parser.add_argument("--episodes", default=256, type=int)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    given, draw = parser.parse_args(), random.Random(0)
    one = draw.random if given.waits == "uniform" else draw.expovariate
    shares = [[one() for _ in range(TURNS - 1)] for _ in range(given.episodes)]
    lines = []
    with tempfile.TemporaryDirectory() as name:
        make_model(Path(name, "model"))

        def play_for(longest_s: float) -> tuple[float, list[list[float]]]:
            scale = longest_s / max(map(sum, shares))
            return play(Path(name), [[scale * x for x in row] for row in shares], given.engine, given.overrides)

        sampling_s, _ = play_for(0)
        for regime, factor in [("About equal", 1), ("Waits dominate", 3)]:
            seconds, waited = play_for(factor * sampling_s)
            longest = max(map(sum, waited))
            in_step = sampling_s + sum(map(max, zip_longest(*waited, fillvalue=0.0)))
            figures = [sampling_s, longest, seconds, seconds / max(sampling_s, longest), in_step]
            lines.append(f"| {regime} | {' | '.join(f'{figure:.2f}' for figure in figures)} |")
    print(f"\n{given.episodes} episodes on {given.engine}, with {given.waits} waits. The ratio's target is {TARGET}.\n")
    print("| Regime | Pure sampling | Longest wait | Finished in | Ratio | Turn by turn |\n|---|---|---|---|---|---|")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
