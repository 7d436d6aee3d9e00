"""Films an episode of a control run's exported policy, without a display."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from fractions import Fraction
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
import yaml
from numpy.typing import NDArray
from PIL import Image

from rlgym.control.env import BatchedEnv
from rlgym.extras import how_to_install
from rlgym.trees import Tree
from rltrain.config.control import ControlConfig
from rltrain.config.load import load_config
from rltrain.control import export
from rltrain.control.env_state import EnvState
from rltrain.control.evaluation import run_episodes
from rltrain.control.stream import Stream
from rltrain.data.order import derive_seed
from rltrain.errors import InputError
from rltrain.launch.control import open_env
from rltrain.runs.atomic import staged
from rltrain.user_code.errors import locate

Frame = NDArray[np.uint8]

GIF_STEPS = 2000
"""Pillow keeps a GIF's frames in memory until the last has come."""


class Video(NamedTuple):
    """A film that was written, and how its episode went."""

    path: Path
    steps: int
    returns: list[float]
    """Each agent's."""
    cut_off_by: Literal["gif", "max_steps"] | None


def record_video(run: str | Path, to: str | Path | None = None, seed: int | None = None) -> Video:
    """Films one episode of a finished run's policy, as a GIF or an MP4."""
    run = Path(os.path.expanduser(run))
    path = run / "video.gif" if to is None else Path(os.path.expanduser(to))
    config, film = _settings(run), _format(path)
    policy, description = export.load(run / "model")
    seed = derive_seed(config.seed, "eval") if seed is None else seed
    limit = min(config.eval.max_steps, GIF_STEPS) if film is _gif else config.eval.max_steps

    for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        os.environ.setdefault(driver, "dummy")
    cpu, usage = torch.device("cpu"), export.usage_of(description)
    with closing(open_env(config.env, 1, cpu, render=True, usage=usage)) as env:
        for name in ("observation_space", "action_space"):
            if export.describe_space(getattr(env, name)) != description[name]:
                raise InputError(f"The {name} of {config.env.id} has changed since {run} was trained.")
        EnvState().load(run / "model").give(env)
        steps = 0
        try:
            with staged(path) as partial, film(partial, env.frames_per_second) as add:

                def act(observation: Tree) -> Tree:
                    nonlocal steps
                    steps += 1
                    add(_draw(env, config.env.id))
                    return policy(observation)

                finished = run_episodes(act, Stream(env, cpu, usage), 1, limit, seed)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}. Choose another file with --to.") from None

    returns = [ended.total_reward for ended in sorted(finished)]
    if steps < limit:
        return Video(path, steps, returns, None)
    return Video(path, steps, returns, "gif" if limit < config.eval.max_steps else "max_steps")


def _settings(run: Path) -> ControlConfig:
    try:
        kind = yaml.safe_load((run / "config.yaml").read_bytes())["kind"]
    except (OSError, KeyError, TypeError, yaml.YAMLError):
        raise InputError(f"{run} is not a run's folder: it has no config.yaml that can be read.") from None
    if kind != "control":
        raise InputError(f"{run} trained a language model. Only a control run can be filmed.")
    config = load_config(run / "config.yaml")
    assert isinstance(config, ControlConfig)
    if not (run / "model").is_dir():
        raise InputError(f"{run} has not finished, so it has no policy yet. Continue it: rltrain train run.dir={run}")
    if not config.env.id:
        raise InputError(f"{run} was trained without env.id, so there is no environment to film.")
    return config


def _format(path: Path) -> Callable[[Path, float], AbstractContextManager[Callable[[Frame], None]]]:
    suffix = path.suffix.lower()
    if suffix not in (".gif", ".mp4") or path.is_dir():
        raise InputError(f"--to {path}: name a file that ends in .gif or .mp4.")
    if suffix == ".mp4" and not find_spec("av"):
        raise InputError(f"An MP4 needs PyAV. {how_to_install('video')} A GIF needs nothing more.")
    return _gif if suffix == ".gif" else _mp4


def _draw(env: BatchedEnv, name: str | None) -> Frame:
    try:
        frame = env.render()
    except Exception as error:
        raise InputError(f"{name} cannot draw here. {locate(error)}") from None
    if frame is None:
        raise InputError(f"{name} draws no frames, so it cannot be filmed.")
    return frame


@contextmanager
def _gif(path: Path, rate: float) -> Iterator[Callable[[Frame], None]]:
    # Browsers slow a GIF down that has over 50 frames a second, so a faster one leaves frames out.
    stride, seen, images = math.ceil(rate / 50), 0, list[Image.Image]()

    def add(frame: Frame) -> None:
        nonlocal seen
        if seen % stride == 0:
            images.append(Image.fromarray(frame).quantize(method=Image.Quantize.MAXCOVERAGE))
        seen += 1

    yield add
    # A GIF counts in hundredths of a second. Rounding each frame's start, not its length, keeps the speed.
    durations = np.diff(np.round(np.arange(len(images) + 1) * stride * 100 / rate)) * 10
    images[0].save(path, "GIF", save_all=True, append_images=images[1:], duration=durations.tolist(), loop=0)


@contextmanager
def _mp4(path: Path, rate: float) -> Iterator[Callable[[Frame], None]]:
    import av

    with path.open("wb") as file, av.open(file, "w", "mp4") as container:
        stream = container.add_stream("libx264", Fraction(rate).limit_denominator(1001))
        codec = stream.codec_context
        codec.pix_fmt = "yuv420p"

        def add(frame: Frame) -> None:
            # The only pixel format that every player shows needs even sides.
            frame = np.pad(frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], "edge")
            if not codec.is_open:
                codec.height, codec.width = frame.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")))

        yield add
        container.mux(stream.encode())
