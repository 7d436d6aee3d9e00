"""Builds the parts of a language run and hands them to the loop."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError

from rltrain.backends.fsdp import AdapterOff, Compute, FsdpBackend, FsdpScorer
from rltrain.commands.inputs import Inputs
from rltrain.config.rules import GROUP_ADVANTAGES
from rltrain.config.schema import Config
from rltrain.data.order import Order
from rltrain.data.prompts import fingerprint, tokenize
from rltrain.engines.protocol import Sampling
from rltrain.engines.torch import TorchEngine
from rltrain.errors import InputError, RunInterruptedError, RunStoppedError, describe
from rltrain.learning.estimator import Estimator
from rltrain.learning.learner import Learner
from rltrain.models.chat import Chat
from rltrain.models.cpu_tuning import keep_freed_memory
from rltrain.models.loading import ModelInfo, choose_device, choose_dtype, inspect_model
from rltrain.rollout.episodes import Player
from rltrain.rollout.evaluation import Evaluator
from rltrain.rollout.reward_pool import RewardPool
from rltrain.rollout.sources import LiveSource, SavedSource, Source
from rltrain.runs.checkpoints import Checkpoint
from rltrain.runs.display import excerpt
from rltrain.runs.folder import RunFolder
from rltrain.runs.health import Health, default_gap_limit
from rltrain.runs.recorder import Recorder
from rltrain.runs.signals import stop_on_signals
from rltrain.trainer import Trainer

log = logging.getLogger(__name__)


@contextmanager
def _explaining(recorder: Recorder) -> Iterator[None]:
    """Ends a run that cannot go on with the cause, and with where it can continue from."""
    try:
        yield
    except (RunStoppedError, RunInterruptedError) as error:
        error.args = (f"{error} {recorder.how_to_continue}",)
        raise
    except (OSError, SafetensorError) as error:
        raise RunStoppedError(f"A file could not be written. {describe(error)}. {recorder.how_to_continue}") from error
    except torch.OutOfMemoryError as error:
        raise RunStoppedError(
            "The device ran out of memory. Lower trainer.micro_batch_tokens or rollout.cache_tokens, or set "
            f"model.gradient_checkpointing=true. {recorder.how_to_continue}"
        ) from error


class Job:
    """Making one checks the input against the tokenizer and the model's config. Only `run` loads weights."""

    def __init__(self, config: Config, inputs: Inputs, rewards: RewardPool | None) -> None:
        assert config.model.path
        self._config, self._inputs, self._rewards, self._path = config, inputs, rewards, config.model.path
        data, rollout = config.data, config.rollout
        device = choose_device(config.trainer.device)
        dtype = choose_dtype(config.model.dtype, device)
        self._compute = Compute(device, dtype, rollout.temperature, config.trainer.micro_batch_tokens)
        self._model = inspect_model(self._path, config.model.trust_remote_code)
        self._chat = chat = Chat(self._model.tokenizer, config.chat, self._model.stop_ids)

        limit = data.max_prompt_tokens
        self._prompts = tokenize("data.train", inputs.train, chat.encode, limit) if inputs.train else []
        self._sets = {name: tokenize(name, posed, chat.encode, limit) for name, posed in inputs.evaluation.items()}
        self._data = fingerprint(self._prompts) if self._prompts else None
        steps = config.trainer.steps
        self._order = Order(len(self._prompts), rollout.prompts_per_step, config.seed, data.shuffle, wraps=bool(steps))
        steps = steps or self._order.steps_per_epoch * (data.epochs or 1)
        self._steps = inputs.saved_steps.stop - 1 if inputs.saved_steps is not None else steps

        self._check_fits(self._model, self._path)
        if config.critic.path:
            critic = inspect_model(config.critic.path, config.model.trust_remote_code)
            if critic.tokenizer.get_vocab() != chat.tokenizer.get_vocab():
                raise InputError(f"critic.path: {config.critic.path} has another tokenizer than the policy.")
            self._check_fits(critic, config.critic.path)

    def _check_fits(self, model: ModelInfo, path: str) -> None:
        prompts = [prompt.token_ids for prompts in (self._prompts, *self._sets.values()) for prompt in prompts]
        longest, new = max(map(len, prompts), default=0), self._config.rollout.max_new_tokens
        if prompts and model.context_length and longest + new > model.context_length:
            raise InputError(
                f"The longest prompt has {longest} tokens and rollout.max_new_tokens is {new}, but {path} reads "
                f"{model.context_length} in all. Lower rollout.max_new_tokens, or set data.max_prompt_tokens."
            )
        if prompts and model.rescales_after and min(map(len, prompts)) <= model.rescales_after < longest + new:
            raise InputError(
                f"{path} changes its position encoding past {model.rescales_after} tokens, so sampler and trainer "
                "would disagree. Keep below that with rollout.max_new_tokens and data.max_prompt_tokens."
            )
        if (highest := max((int(ids.max()) for ids in prompts), default=0)) >= model.vocabulary:
            raise InputError(f"A prompt has the token id {highest}, but {path} has only {model.vocabulary} embeddings.")

    def run(self, folder: RunFolder) -> None:
        config, steps = self._config, self._steps
        start = folder.starting_point(config.run.resume)
        done = start.manifest.step if start else 0
        if folder.finished_at == steps:
            log.info(f"{folder.path} has finished its {steps} steps. Raise trainer.steps to train on.")
            return
        self._check_start(folder, start)
        self._announce(folder, start)

        backends = self._backends(start)
        if self._compute.device.type == "cpu":
            keep_freed_memory()
        recorder = Recorder(
            folder, config, steps, start, backends, self._data, lambda t: self._chat.response_text(t.sampled_ids, ())
        )
        trainer = self._trainer(backends, recorder)
        trainer.health.state.update(start.manifest.health if start else {})

        def export(name: str, into: Path) -> None:
            backends["policy" if name == "model" else name].export(into)
            self._chat.tokenizer.save_pretrained(into)

        with stop_on_signals() as stop, _explaining(recorder):
            with recorder.opened():
                trainer.run(done, steps, stop)
            folder.finish(steps, ["model", "critic"] if "critic" in backends else ["model"], export)
        recorder.show_result()
        log.info(f"The trained {'adapter' if config.model.lora.rank else 'model'} is in {folder.path / 'model'}")

    def _check_start(self, folder: RunFolder, start: Checkpoint | None) -> None:
        forked = start is not None and start.path.parent != folder.checkpoints.folder
        if (folder.path / "model").exists() and (start is None or forked):
            raise InputError(
                f"run.dir: {folder.path} holds a trained model but no checkpoint to continue from. "
                f"To train it further, set model.path={folder.path / 'model'} and a new run.dir."
            )
        if (folder.finished_at or 0) > self._steps:
            raise InputError(
                f"{folder.path} is at step {folder.finished_at}, past this run's end. Raise trainer.steps."
            )
        done, saved = start.manifest.step if start else 0, self._inputs.saved_steps
        if saved is not None and saved.start > done + 1:
            raise InputError(f"rollout.load starts at step {saved.start}, but this run needs step {done + 1}.")
        if start is None:
            return
        if done > self._steps or (forked and done == self._steps):
            raise InputError(
                f"{start.path} is at step {done}, and this run ends at {self._steps}. Raise trainer.steps."
            )
        if not forked and start.manifest.data != self._data:
            raise InputError(
                f"The training prompts have changed since {start.path} was saved. Restore them or, to go on with the "
                f"new ones, set a new run.dir and run.resume={start.path}."
            )

    def _announce(self, folder: RunFolder, start: Checkpoint | None) -> None:
        dtype = str(self._compute.dtype).removeprefix("torch.")
        log.info(
            f"Training {self._path} on {self._compute.device.type} in {dtype} for {self._steps} steps, in {folder.path}"
        )
        if start:
            log.info(f"Resuming from step {start.manifest.step}: {start.path}")
        if self._config.critic.only or self._config.critic.warmup_steps >= self._steps:
            log.warning("Only the critic trains in this run. model/ will be the policy as it started.")
        if self._prompts:
            first = self._prompts[0].token_ids.tolist()
            lines = "\n".join(f"  | {excerpt(line, 2000)}" for line in self._chat.decode(first).split("\n"))
            log.info(f"{len(self._prompts)} prompts. The first, as the model sees it ({len(first)} tokens):\n{lines}")

    def _backends(self, start: Checkpoint | None) -> dict[str, FsdpBackend]:
        config = self._config
        shared = config.model, config.optim, self._compute, config.seed
        backends = {"policy": FsdpBackend("policy", self._path, *shared)}
        if config.algorithm.advantage == "gae":
            backends["critic"] = FsdpBackend("critic", config.critic.path or self._path, *shared)
        if start is None:
            return backends
        for name, backend in backends.items():
            if (start.path / name).is_dir():
                backend.load(start.path / name)
                log.info(f"The {name}'s trained weights come from the checkpoint.")
            else:
                log.info(f"The checkpoint has no {name}, so it starts untrained.")
        return backends

    def _reference(self, policy: FsdpBackend) -> FsdpScorer | None:
        if not self._config.algorithm.kl.coef:
            return None
        if self._config.model.lora.rank:
            return AdapterOff(policy.network, self._compute)
        return FsdpScorer.frozen(self._path, self._config.model, self._compute)

    def _trainer(self, backends: dict[str, FsdpBackend], recorder: Recorder) -> Trainer:
        config, inputs, chat = self._config, self._inputs, self._chat
        algorithm, rollout = config.algorithm, config.rollout
        policy, critic = backends["policy"], backends.get("critic")
        engine = TorchEngine(policy.network, chat.decode, rollout.cache_tokens)
        sampling = Sampling(rollout.max_new_tokens, rollout.temperature, chat.stop_ids, tuple(rollout.stop))
        player = Player(engine, chat, self._rewards, config.reward) if self._rewards else None

        source: Source
        if rollout.load:
            source = SavedSource(Path(rollout.load), self._model.vocabulary)
        else:
            assert player
            source = LiveSource(player, self._prompts, self._order, rollout.group_size, sampling)
        evaluator = None
        if player and self._sets:
            evaluator = Evaluator(
                player, self._sets, replace(sampling, temperature=config.eval.temperature), config.seed
            )
        full_precision = self._compute.dtype == torch.float32
        return Trainer(
            source=source,
            estimator=Estimator(algorithm, policy, critic, self._reference(policy), inputs.custom_advantage),
            learner=Learner(
                policy=policy,
                critic=critic,
                algorithm=algorithm,
                critic_config=config.critic,
                optim=config.optim,
                steps=self._steps,
                seed=config.seed,
                max_new_tokens=rollout.max_new_tokens,
                custom_loss=inputs.custom_loss,
            ),
            engine=engine,
            evaluator=evaluator,
            recorder=recorder,
            health=Health(
                reward=config.reward,
                check=config.check,
                gap_limit=config.check.max_logprob_gap or default_gap_limit(full_precision, self._model.has_experts),
                steps=self._steps,
                compares_groups=algorithm.advantage in GROUP_ADVANTAGES,
                replay=bool(rollout.load),
            ),
            eval_every=config.eval.every,
            save_every=config.run.save_every,
        )
