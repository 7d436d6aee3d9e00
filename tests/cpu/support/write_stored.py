"""Writes a small example of each stored format into a new folder: `python tests/cpu/support/write_stored.py NAME`.

The folder is tests/cpu/stored/NAME, which test_stored.py opens. One that exists is never written again.
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")

import numpy as np
import tiny
import torch
from safetensors.torch import load_file
from truncation_oracle import mask_of

import rltrain
from rltrain.backends.tensor_files import Piece, write_shard
from rltrain.control import export
from rltrain.runs import rollout_files
from rltrain.runs.checkpoints import Checkpoints, read_manifest
from rltrain.types import Failure, Segment, StopReason, Trajectory

PLACE = "/stored"
"""Stands for the folder in every path that is stored."""
REWARD = "def score(response):\n    return sum(character.isdigit() for character in response) / 4\n"
LANGUAGE = {
    "model.path": "base",
    "data.train": "prompts.jsonl",
    "reward": {"function": "reward.py:score", "workers": 1},
    "rollout": {"prompts_per_step": 2, "group_size": 4, "max_new_tokens": 6, "save": True},
    "optim": {"lr": 0.01, "eps": 1e-3},  # With a tiny eps, Adam turns one CPU's rounding into whole steps.
    "trainer.steps": 2,
}
CONTROL = {
    "env.num_envs": 2,
    "rollout.steps_per_env": 8,
    "algorithm.minibatch_size": 8,
    "model.hidden": [4],
    "trainer.total_env_steps": 32,
    "eval.episodes": 1,
    "run.save_every": 0,
}
OFF_POLICY = {**CONTROL, "algorithm.warmup_env_steps": 8, "buffer.capacity": 64}
RUNS = {
    "full": {**LANGUAGE, "rollout.filter": "varied", "eval.datasets": [{"name": "all", "path": "prompts.jsonl"}]},
    "lora": {**LANGUAGE, "model.lora.rank": 2, "algorithm.advantage": "gae"},
    "ppo": {**CONTROL, "env.id": "gymnasium:Pendulum-v1", "env.args.wrappers": ["NormalizeReward"]},
    "dqn": {**OFF_POLICY, "env.id": "gymnasium:CartPole-v1", "algorithm.name": "dqn", "buffer.prioritized": True},
    "sac": {**OFF_POLICY, "env.id": "gymnasium:Pendulum-v1", "algorithm.name": "sac"},
}


def write_runs():
    tiny.make_model("base", hidden_size=8, intermediate_size=8, num_hidden_layers=1, head_dim=2)
    tiny.write_jsonl(Path("prompts.jsonl"), [{"prompt": f"ab {i}?", "answer": str(i)} for i in range(4)])
    Path("reward.py").write_text(REWARD)
    for name, settings in RUNS.items():
        rltrain.train({"run.save_every": 1, **settings, "run.dir": name})


def write_actions():
    """What each exported policy does now."""
    torch.manual_seed(0)
    played = {}
    for name in ("ppo", "dqn", "sac"):
        policy, description = export.load(Path(name, "model"))
        observations = (3 * torch.randn(12, *description["observation_space"]["shape"])).round()
        played[name] = {"observations": observations.tolist(), "actions": policy(observations).tolist()}
    Path("actions.json").write_text(json.dumps(played) + "\n")


def write_in_shards(whole, folder):
    """A checkpoint as two workers write it."""
    shutil.copy(whole / "config.yaml", folder)
    for shard in (0, 1):
        files = {
            stem: {
                name: Piece(tensor.chunk(2)[shard], shard * len(tensor.chunk(2)[0])) if tensor.ndim else Piece(tensor)
                for name, tensor in load_file(whole / f"policy/{stem}.safetensors").items()
            }
            for stem in ("weights", "optimizer")
        }
        write_shard(shard, int((whole / "policy/frozen.crc32").read_text(), 16), files, folder / "policy")


def write_rollouts():
    """With the columns that only agents, pictures and experts fill."""

    def experts(*tokens):
        return np.array(tokens, np.int16).reshape(-1, 1, 2)

    first = Segment.from_turn([0, 2], [7], [-0.5], [3], experts([0, 1], [2, 3], [-1, -1]), (b"one", b"two"))
    second = Segment.from_turn([0], [8, 1], [-1.0, -2.0], [3, 4], experts([1, 0], [3, 1], [-1, -1]))
    second.rewards = np.array([0.0, 0.25, 0.0])
    third = Segment.from_turn([0], [9], [-0.25], [4], experts([2, 0], [-1, -1]), (b"one",))
    trajectories = [
        Trajectory([first, second], 1.5, StopReason.TURNS, 0, 11, reward_parts={"format": 1.0}),
        Trajectory([third], None, StopReason.TIME, 1, 12, Failure.TIMEOUT),
    ]
    rollout_files.write(Path("rollouts/step_5.parquet"), trajectories, [0.75], temperature=0.7)


def write_masked_rollouts():
    masks = [mask_of([7, 300]), None, mask_of([1, 2, 9], as_bitmap=True)]
    segment = Segment.from_turn([0], [7, 8, 1], [-0.5, -1.0, -2.0], [0] * 3, sampling_masks=masks)
    rollout_files.write(Path("masked/step_1.parquet"), [Trajectory([segment], 1.0, StopReason.STOP, 0, 0)], [0.0], 1.0)


def write_buffers():
    number = torch.arange(6)
    rows = {"id": number, "seen": {"half": (number / 2).bfloat16(), "pair": (number.byte(), number % 2 == 0)}}
    uniform, prioritized = rltrain.ReplayBuffer(4), rltrain.PrioritizedReplayBuffer(4, alpha=0.5, beta=1.0)
    uniform.extend(rows)
    prioritized.extend(rows)
    batch, indices, _ = prioritized.sample(100)
    prioritized.update_priorities(indices, batch["id"].float() ** 2)
    uniform.save("replay/uniform")
    prioritized.save("replay/prioritized")


def hide_place(folder):
    for path in filter(Path.is_file, folder.rglob("*")):
        if path.suffix in (".yaml", ".json", ".jsonl"):
            path.write_bytes(path.read_bytes().replace(bytes(folder), PLACE.encode()))
    for path in list(folder.glob("*/checkpoints/step_*")):  # Their checksums cover the settings.
        copy = partial(shutil.copytree, path, ignore=shutil.ignore_patterns("manifest.json"), dirs_exist_ok=True)
        Checkpoints(path.parent).save(read_manifest(path), copy)


def main(name):
    if (target := Path(__file__).absolute().parents[1] / "stored" / name).exists():
        sys.exit(f"{target} exists, and stays as it is. Choose a new name.")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_runs()
        write_actions()
        write_rollouts()
        write_masked_rollouts()
        write_buffers()
        hide_place(Path.cwd())
        whole = Path("full/checkpoints/step_1")
        Checkpoints(Path("sharded")).save(read_manifest(whole), partial(write_in_shards, whole))
        shutil.copytree(folder, target, ignore=shutil.ignore_patterns(".*", "__pycache__", "README.md"))


if __name__ == "__main__":
    main(*sys.argv[1:])
