"""Runs to report on, and the data of their page."""

import json
import re
from pathlib import Path

import tiny
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import rltrain
from rltrain.cli import main
from rltrain.config.load import dump_config, load_config
from rltrain.runs import rollout_files
from rltrain.types import Segment, StopReason, Trajectory

MARKUP = '</script><script>window.ran = 1</script><!--<script><img src=x onerror="window.ran = 1"> &amp; $data'
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": "<b>2</b>"}}\n</tool_call>'


def report(*runs):
    assert main(["report", *map(str, runs), "--to", "page.html"]) == 0
    html = Path("page.html").read_text(encoding="utf-8")
    return json.loads(re.search(r'type="application/json">([^<]*)</script>', html)[1])["runs"]


def shown(run, source=0, step=0):
    """That step's attempts, each turn as (role, text)."""
    samples = run["samples"]
    attempts = samples["sources"][source]["steps"][step]["attempts"]
    return [{**one, "turns": [(t["role"], samples["texts"][t["text"]]) for t in one["turns"]]} for one in attempts]


def stored_run(name, rows, rollouts=(), **settings):
    """A folder from the product's own writers, for what a tiny model would not say or take too long for."""
    (folder := Path(name)).mkdir(parents=True)
    config = load_config({"model.path": "gone/model", "env.id": "compare", "rollout.save": True, **settings})
    (folder / "config.yaml").write_text(dump_config(config), encoding="utf-8")
    tiny.write_jsonl(folder / "metrics.jsonl", rows)
    for step, trajectories in dict(rollouts).items():
        rollout_files.write(rollout_files.path_for(folder / "rollouts", step), trajectories, None, 1.0)
        characters().save(str(folder / "tokenizer.json"))
    return folder


def characters():
    """A token's id is its ASCII code. 128 is the end token."""
    tokenizer = Tokenizer(models.WordLevel({chr(code): code for code in range(128)}, unk_token="?"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    tokenizer.add_special_tokens(["<|end|>"])
    return tokenizer


def episode(*segments, reward=0.0, group=0):
    """Each segment is a list of texts: given, sampled, given, and so on."""
    made = []
    for texts in segments:
        turns = [list(text.encode()) + [128] * (place % 2) for place, text in enumerate(texts)]
        ids, mask = [i for turn in turns for i in turn], [n % 2 == 1 for n, turn in enumerate(turns) for _ in turn]
        made.append(Segment(ids, mask, [0.0] * len(ids), [0] * len(ids)))
    return Trajectory(made, reward, StopReason.STOP, group, row=group)


def long_rows():
    rows = [{"step": step, "reward/mean": step / 2000, "grad_norm": 1.0, "time/step": 2.0} for step in range(1, 2001)]
    rows[1233]["grad_norm"] = 500.0
    return rows


def control_run(folder):
    """Three steps of 128 environment steps."""
    small = {"env.num_envs": 2, "rollout.steps_per_env": 64, "trainer.total_env_steps": 384, "eval.episodes": 3}
    return rltrain.train({"env.id": "gymnasium:CartPole-v1", **small, "run.dir": folder})
