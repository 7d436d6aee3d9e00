"""Builds the parts of a control run, and hands them to its loop or exports its checkpoint."""

import logging
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import torch
import yaml
from gymnasium import spaces
from gymnasium.vector.utils import create_empty_array
from safetensors import SafetensorError

from rlgym.control.env import BatchedEnv, ContractError
from rlgym.control.registry import make
from rlgym.control.usage import DEFAULT, VERSION, Usage
from rlgym.trees import Tree, named_leaves
from rltrain.callbacks import Callbacks
from rltrain.config.control import ControlConfig
from rltrain.config.control.sections import ControlEnvConfig
from rltrain.config.keys import flatten, within
from rltrain.control import version_1
from rltrain.control.algorithm import Algorithm
from rltrain.control.env_state import EnvState
from rltrain.control.evaluation import run_episodes, summarize
from rltrain.control.export import export
from rltrain.control.loop import POLICY_VERSION, ControlTrainer, Evaluate, is_finished, planned_steps
from rltrain.control.networks import check_mask_place, is_normalizable
from rltrain.control.stream import Stream
from rltrain.data.order import derive_seed
from rltrain.errors import AbandonedError, InputError, RunStoppedError, check_version
from rltrain.runs import atomic
from rltrain.runs.checkpoints import Checkpoint, read_manifest
from rltrain.runs.display import show_outcome
from rltrain.runs.folder import RunFolder
from rltrain.runs.model_card import history, keep_users_card, write_card
from rltrain.runs.run_log import RunLog, Saveable
from rltrain.runs.signals import StopRequest, stopping_on_signals
from rltrain.types import Metrics
from rltrain.user_code.errors import user_code_errors

log = logging.getLogger(__name__)

_SMALL = 1_000_000
"""Networks with fewer weights than this, and no convolutions, are fastest on one thread."""
_ROW_BYTES = 32
"""Roughly, of a row of the replay buffer without its two observations."""
_SHAPES_REPLAY = ("buffer.capacity", "buffer.prioritized", "buffer.alpha")


def run_control(config: ControlConfig, folder: RunFolder, started: float, callbacks: Callbacks) -> None:
    """`started` is when the command began, by `time.monotonic`."""
    device, scratch = choose_device(config.trainer.device), folder.path / ".replay"
    likely = folder.likely_starting_point(config.run.resume)
    usage = _usage_for(config, likely.path if likely else None)
    with ExitStack() as stack:
        stream = _open_stream(config.env, config.env.num_envs or 1, device, usage, stack) if config.env.id else None
        stack.enter_context(folder.claim(config))
        start = folder.starting_point(config.run.resume)
        done, env_steps = (start.manifest.step, int(start.manifest.health.get("env_steps", 0))) if start else (0, 0)
        if _has_nothing_left(config, folder, start, is_finished(config, done, env_steps)):
            return

        atomic.erase(scratch)
        stack.callback(atomic.erase, scratch)
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        torch.manual_seed(derive_seed(config.seed, "weights"))
        name, algorithm = config.algorithm.name, _build_algorithm(config, stream, device, scratch, usage)
        _check_observations(config, algorithm, by_agent=bool(stream and stream.env.agents))
        stack.enter_context(_threads(config.trainer.threads, algorithm.networks))
        log.info(f"Training {name} on {config.env.id or ', '.join(config.data.train)}, on {device}, in {folder.path}")
        env_state = EnvState()
        if start:
            _resume(config, algorithm, start, folder)
            env_state.load(start.path / "env")

        evaluate, streams = None, [stream] if stream else []
        if stream and config.eval.episodes:
            streams.append(_evaluation_stream(config, stream, usage, stack))
            evaluate = _evaluator(config, algorithm, streams[-1], env_state)
        best = "eval/return" if config.eval.every else "episode/return"
        saved: dict[str, Saveable] = {"policy": algorithm, "env": env_state}
        run_log = RunLog(folder, config, planned_steps(config), start, saved, algorithm.data, best, "eval/return")
        stop = StopRequest(started, config.run.time_limit_s, lambda: run_log.longest_save_s)
        training = None if config.data.train else stream
        loop = ControlTrainer(config, algorithm, training, env_state, evaluate, run_log, stop, callbacks)
        _check_room(config, algorithm, run_log)

        def call_began_at() -> float:
            return min((one.call_began_at for one in streams), default=math.inf)

        def write_model(_: str, into: Path) -> None:
            _write_policy(algorithm, stream, env_state, into)
            write_card(into, history.of_run(folder, config, run_log.step))
            keep_users_card(folder.path / "model")

        with stopping_on_signals(stop, call_began_at), run_log.opened():
            if loop.stream:
                # An episode under way cannot be saved, so a resumed run starts new ones.
                env_state.give(loop.stream.env)
                _first_reset(loop.stream, derive_seed(config.seed, "env", done))
                loop.stream.env_steps = env_steps
            loop.run()
            folder.finish(run_log.step, ["model"], write_model)
        show_outcome(folder, config)
        log.info(f"The trained policy is in {folder.path / 'model'}")


def export_checkpoint(config: ControlConfig, checkpoint: Path, folder: Path) -> None:
    """A checkpoint does not describe its networks, so the environment or the data shapes them, as in its run."""
    cpu, usage = torch.device("cpu"), _usage_for(config, checkpoint)
    with tempfile.TemporaryDirectory(prefix="rltrain-") as scratch, ExitStack() as stack:
        stream = _open_stream(config.env, 1, cpu, usage, stack) if config.env.id else None
        algorithm = _build_algorithm(config, stream, cpu, Path(scratch), usage)
        _load_checkpoint(algorithm, checkpoint, with_replay=False)
        _write_policy(algorithm, stream, EnvState().load(checkpoint / "env"), folder)


def _usage_for(config: ControlConfig, checkpoint: Path | None) -> Usage:
    """For a run that starts at `checkpoint`. Cloning only evaluates in its environment."""
    version = int(read_manifest(checkpoint).health.get(POLICY_VERSION, 1)) if checkpoint else VERSION
    check_version(checkpoint, version, VERSION)
    clones = bool(config.data.train)
    return Usage(version, evaluation=clones, for_policy=version > 1 and not clones)


def open_env(
    config: ControlEnvConfig, copies: int, device: torch.device, render: bool = False, usage: Usage = DEFAULT
) -> BatchedEnv:
    assert config.id
    with user_code_errors("env.id"):
        return make(config.id, copies, device=str(device), render=render, args=config.args, usage=usage)


def _open_stream(config: ControlEnvConfig, copies: int, device: torch.device, usage: Usage, stack: ExitStack) -> Stream:
    env = stack.enter_context(closing(open_env(config, copies, device, usage=usage)))
    # Version 1 recorded the wrappers' returns, and `run.keep` compares a run's later ones with those.
    return Stream(env, device, usage, unwrapped=not usage.is_original)


def _first_reset(stream: Stream, seed: int) -> None:
    try:
        with suppress(AbandonedError):  # The loop then stops before its first step.
            stream.reset(seed)
    except RunStoppedError as error:
        if isinstance(error.__cause__, ContractError):
            raise InputError(f"env.id: {error.__cause__}") from None
        raise


def _build_algorithm(
    config: ControlConfig, stream: Stream | None, device: torch.device, scratch: Path, usage: Usage
) -> Algorithm:
    if stream and stream.env.needs_normalization:
        config = config.model_copy(update={"model": config.model.model_copy(update={"normalize_observations": True})})
    name = config.algorithm.name
    build = getattr(import_module(f"rltrain.control.{name}"), name.capitalize())
    algorithm: Algorithm = build(config, stream, device, scratch)
    algorithm.version = usage.version
    if usage.is_original:
        version_1.use_its_scales(algorithm.networks)
    return algorithm


def _write_policy(algorithm: Algorithm, stream: Stream | None, env_state: EnvState, folder: Path) -> None:
    normalizes = bool(stream and stream.env.needs_normalization)
    export(algorithm.policy, algorithm.observation_space, algorithm.action_space, folder, algorithm.version, normalizes)
    env_state.save(folder)


def choose_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("trainer.device=cuda, but PyTorch sees no GPU. Use auto or cpu.")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def _has_nothing_left(config: ControlConfig, folder: RunFolder, start: Checkpoint | None, finished: bool) -> bool:
    key = "data.epochs" if config.data.train else "trainer.total_env_steps"
    own = start is not None and start.path.parent == folder.checkpoints.folder
    if (folder.path / "model").exists() and not own:
        raise InputError(f"run.dir: {folder.path} holds a trained policy but no checkpoint to continue from.")
    if start and finished and not own:
        raise InputError(f"{start.path} is already at this run's end. Raise {key}.")
    if start and finished and folder.finished_at == start.manifest.step:
        log.info(f"{folder.path} has finished. Raise {key} to go on.")
        return True
    return False


def _check_room(config: ControlConfig, algorithm: Algorithm, run_log: RunLog) -> None:
    weights = sum(tensor.nbytes for tensor in algorithm.networks.state_dict().values())
    moments = sum(tensor.nbytes for optimizer in algorithm.optimizers.values() for tensor in optimizer.state.values())
    stored = final = 0
    if algorithm.replay is not None:
        observation = sum(leaf.nbytes for _, leaf in named_leaves(create_empty_array(algorithm.observation_space)))
        row = 2 * observation + _ROW_BYTES
        stored, final = row * len(algorithm.replay), row * min(config.buffer.capacity, config.trainer.total_env_steps)
    run_log.check_room(weights + moments + stored, weights, growth=max(0, final - stored))


def _check_observations(config: ControlConfig, algorithm: Algorithm, by_agent: bool) -> None:
    space = algorithm.observation_space
    for own in space.values() if by_agent and isinstance(space, spaces.Dict) else [space]:
        check_mask_place(own)
    if algorithm.version > 1:  # Under version 1, SAC had another default.
        config.enforce(config.observation_rules(is_normalizable(space)))


def _resume(config: ControlConfig, algorithm: Algorithm, start: Checkpoint, folder: RunFolder) -> None:
    if start.path.parent == folder.checkpoints.folder and start.manifest.data != algorithm.data:
        raise InputError(
            f"The episodes of data.train have changed since {start.path} was saved. Restore them or, to go on with "
            f"the new ones, set a new run.dir and run.resume={start.path}."
        )
    theirs = flatten(yaml.safe_load((start.path / "config.yaml").read_bytes()))
    ours = flatten(config.model_dump(mode="json"))
    changed = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
    for key in ("algorithm.name", "model.activation"):  # The shapes of the weights need not show these.
        if key in changed:
            raise InputError(f"{start.path} does not fit this run: its {key} is {theirs[key]}, not {ours[key]}.")
    outdates_replay = [key for key in changed if within(key, "env", *_SHAPES_REPLAY)]
    if outdates_replay and algorithm.replay is not None:
        log.info(f"The replay buffer starts empty, because {outdates_replay[0]} has changed.")
    _load_checkpoint(algorithm, start.path, with_replay=not outdates_replay)
    log.info(f"Resuming from step {start.manifest.step}: {start.path}")


def _load_checkpoint(algorithm: Algorithm, path: Path, with_replay: bool) -> None:
    try:
        algorithm.load(path / "policy", with_replay)
    except (ValueError, FileNotFoundError, SafetensorError) as error:
        raise InputError(f"{path} does not fit this run: {str(error).rstrip('.')}.") from None


def _evaluation_stream(config: ControlConfig, training: Stream, usage: Usage, stack: ExitStack) -> Stream:
    """Copies of its own, so that it cuts no training episode short."""
    if config.data.train:
        return training
    copies = min(config.eval.episodes, training.env.num_envs)
    stream = _open_stream(config.env, copies, training.device, replace(usage, evaluation=True), stack)
    if config.eval.every and set(map(id, stream.env.simulators())) & set(map(id, training.env.simulators())):
        raise InputError(
            f"env.id: {config.env.id} gives the same object each time, so an evaluation would reset the episodes "
            "that are training. Let it build a new one, or leave eval.every out."
        )
    return stream


def _evaluator(config: ControlConfig, algorithm: Algorithm, stream: Stream, env_state: EnvState) -> Evaluate:
    episodes, seed = config.eval.episodes, derive_seed(config.seed, "eval")

    def evaluate(tick: Callable[[], None]) -> Metrics:
        def act(observation: Tree) -> Tree:
            tick()
            return algorithm.policy(observation)

        env_state.give(stream.env)
        finished = run_episodes(act, stream, episodes, config.eval.max_steps, seed)
        return summarize(finished, stream.env.agents, "eval")

    return evaluate


@contextmanager
def _threads(count: int | None, networks: torch.nn.Module) -> Iterator[None]:
    before = torch.get_num_threads()
    convolves = any(isinstance(module, torch.nn.Conv2d) for module in networks.modules())
    is_small = sum(weight.numel() for weight in networks.parameters()) < _SMALL and not convolves
    torch.set_num_threads(count or (1 if is_small else before))
    try:
        yield
    finally:
        torch.set_num_threads(before)
