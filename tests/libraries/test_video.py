"""`rltrain video`, compared with what Gymnasium draws. Its refusals that need no drawing are in tests/cpu."""

import sys
from pathlib import Path

import av
import gymnasium
import numpy as np
import pytest
import torch
from off_policy_code import settings
from PIL import Image, ImageSequence

import rltrain
from rltrain.cli import main
from rltrain.tools import video

pytestmark = pytest.mark.library("gymnasium")

FADE = """
import gymnasium, numpy as np

class Fade(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(2)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 125}

    def __init__(self, render_mode=None, breaks=False):
        self.render_mode, self.breaks = render_mode, breaks

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return 0, {}

    def step(self, action):
        self.place += 1
        return 0, 1.0, self.place == 30, False, {}

    def render(self):
        if self.breaks and self.place == 4:
            raise RuntimeError("no graphics card")
        return np.full((33, 47, 3), 8 * self.place, np.uint8)
"""


def train(env, folder="run", **changes):
    return rltrain.train(settings("dqn", env, {"trainer.total_env_steps": 24, "run.dir": folder, **changes}))


def fade(**changes):
    Path("fade.py").write_text(FADE)
    return train("fade.py:Fade", **changes)


def read_gif(path):
    with Image.open(path) as gif:
        frames = [(np.array(frame.convert("RGB")), frame.info["duration"]) for frame in ImageSequence.Iterator(gif)]
    return np.array([frame for frame, _ in frames]), sum(duration for _, duration in frames) / 1000


def read_mp4(path):
    with av.open(str(path)) as container:
        frames = np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
        return frames, len(frames) / container.streams.video[0].average_rate


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    return train("gymnasium:CartPole-v1", tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize(("file", "read"), [("film.gif", read_gif), ("more/film.mp4", read_mp4)])
def test_a_video_shows_the_episode_that_the_policy_plays_from_the_seed(cartpole, capsys, file, read):
    policy = torch.export.load(cartpole / "model/policy.pt2").module()
    env, wanted, over = gymnasium.make("CartPole-v1", render_mode="rgb_array"), [], False
    observation, _ = env.reset(seed=7)
    while not over:
        wanted.append(env.render())
        observation, _, terminated, truncated, _ = env.step(policy(torch.from_numpy(observation)[None]).item())
        over = terminated or truncated

    assert main(["video", str(cartpole), "--to", file, "--seed", "7"]) == 0
    assert f"{len(wanted)} steps, return {len(wanted)}" in capsys.readouterr().out
    frames, seconds = read(file)
    assert seconds == pytest.approx(len(wanted) / 50)
    for i in 0, -1:  # Each end is like its own frame, and unlike the other end's.
        assert (np.abs(frames[i].astype(int) - wanted[i]) > 80).mean() < 2e-4
        assert (np.abs(frames[i].astype(int) - wanted[-1 - i]) > 80).mean() > 1e-3


def test_a_fast_environment_of_odd_size_keeps_its_speed():
    run = fade()
    assert main(["video", str(run)]) == main(["video", str(run), "--to", "film.mp4"]) == 0
    frames, seconds = read_gif(run / "video.gif")
    assert (frames[:, 0, 0, 0].tolist(), seconds) == (list(range(0, 240, 24)), 30 / 125)
    frames, seconds = read_mp4("film.mp4")
    assert (frames.shape, float(seconds)) == ((30, 34, 48, 3), 30 / 125)
    np.testing.assert_allclose(frames.mean((1, 2, 3)), range(0, 240, 8), atol=4)


def test_a_long_episode_is_cut_with_a_notice(monkeypatch, capsys):
    run = fade(**{"eval.max_steps": 20})
    monkeypatch.setattr(video, "GIF_STEPS", 9)
    assert main(["video", str(run)]) == main(["video", str(run), "--to", "film.mp4"]) == 0
    assert (len(read_gif(run / "video.gif")[0]), len(read_mp4("film.mp4")[0])) == (3, 20)
    printed = capsys.readouterr().out
    assert "An MP4 holds more" in printed and "eval.max_steps" in printed


@pytest.mark.parametrize("file", ["film.gif", "film.mp4"])
def test_a_failure_to_draw_is_named_and_spares_an_earlier_video(capsys, file):
    run = fade(**{"env.args.breaks": True})
    Path(file).write_text("earlier")
    assert main(["video", str(run), "--to", file]) == 2
    assert "cannot draw here. RuntimeError: no graphics card" in capsys.readouterr().err
    assert [path.read_text() for path in Path().glob("*film*")] == ["earlier"]


def test_an_environment_without_pictures_is_refused(capsys):
    assert main(["video", str(train("Counter"))]) == 2
    assert "cannot be drawn" in capsys.readouterr().err


def test_an_mp4_without_pyav_names_the_extra(cartpole, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "av", None)
    assert main(["video", str(cartpole), "--to", "film.mp4"]) == 2
    assert "uv sync --extra video" in capsys.readouterr().err
