"""Rollouts whose rewards are scripted, and the guides' examples that use them."""

import re
import textwrap
from pathlib import Path

import numpy as np
import yaml

import rltrain
from rlgym import Task
from rltrain.config.load import load_config
from rltrain.data.order import derive_seed
from rltrain.data.prompts import TokenizedPrompt
from rltrain.types import Failure, Segment, StopReason, Trajectory

ROOT = Path(__file__).parents[3]


class Scripted:
    """A runner whose rewards are `score(row, sample)`. A `Failure` leaves the answer unscored."""

    def __init__(self, score):
        self.score, self.rounds = score, []

    def run(self, prompts, samples, sampling, seed, tick, step):
        self.rounds.append([prompt.row for prompt in prompts])
        return [self.episode(p.row, g, s, seed) for g, p in enumerate(prompts) for s in range(samples)]

    def episode(self, row, group, sample, seed):
        score = self.score(row, sample)
        reward, failure = (None, score) if isinstance(score, Failure) else (score, None)
        segment = Segment.from_turn([0], [derive_seed(seed, group, sample) % 1000], [-1.0], [0])
        parts, response = {"sample": sample}, f"{row}.{sample}"
        return Trajectory([segment], reward, StopReason.STOP, group, row, failure, parts, response)


def make_prompts(count):
    tasks = [Task([{"role": "user", "content": f"q{row}"}], str(row), {"level": row}) for row in range(count)]
    return [TokenizedPrompt(row, task, np.zeros(1, np.int32), task.messages) for row, task in enumerate(tasks)]


def run_example(path, base, folder, *changes):
    changes = [f"model.path={base['model.path']}", "reward.workers=1", f"run.dir={folder}", *changes]
    return rltrain.train(load_config(path, changes))


def quoted_code(guide):
    """Each Python or YAML block of a guide, once its front matter is seen to name it."""
    text = (ROOT / "docs/guides" / guide / "SKILL.md").read_text(encoding="utf-8")
    front = yaml.safe_load(text.split("---")[1])
    assert front["name"] == guide and front["description"]
    blocks = re.findall(r"^( *)```(?:python|yaml)\n(.*?)^ *```", text, re.M | re.S)
    assert blocks
    return [textwrap.dedent(f"{indent}#\n{block}").removeprefix("#\n") for indent, block in blocks]
