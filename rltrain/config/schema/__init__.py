"""Every setting of a language run, with its type, default, meaning and rules. docs/settings.md is made from these."""

from collections.abc import Collection, Iterator
from typing import Any, Literal

from rltrain.config.keys import PLANNED_SWITCHES, within
from rltrain.config.rules import NoEffect, RootConfig, Rules
from rltrain.config.schema import supervised
from rltrain.config.schema.algorithm import AlgorithmConfig, CriticConfig, DistillConfig, FunctionSignature, OptimConfig
from rltrain.config.schema.data import ChatConfig, DataConfig
from rltrain.config.schema.episodes import AgentConfig, EnvConfig
from rltrain.config.schema.evaluation import EvalConfig, EvalSetConfig
from rltrain.config.schema.model import ModelConfig
from rltrain.config.schema.reward import RewardConfig
from rltrain.config.schema.rollout import EngineGroupConfig, RolloutConfig
from rltrain.config.schema.run import CheckConfig, LogConfig, RunConfig
from rltrain.config.schema.trainer import ClusterConfig, TrainerConfig
from rltrain.config.section import Seed


class Config(RootConfig):
    """A whole run on a language model."""

    kind: Literal["language", "sft", "dpo"] = "language"
    """RL, [`sft`](sft.md) or [`dpo`](dpo.md). `control`, for games and robots, has [its own](control-settings.md)."""
    seed: Seed = 0
    """Decides the data's order, sampling and new weights."""
    model: ModelConfig = ModelConfig()
    chat: ChatConfig = ChatConfig()
    data: DataConfig = DataConfig()
    env: EnvConfig = EnvConfig()
    agent: AgentConfig = AgentConfig()
    reward: RewardConfig = RewardConfig()
    rollout: RolloutConfig = RolloutConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    distill: DistillConfig = DistillConfig()
    critic: CriticConfig = CriticConfig()
    optim: OptimConfig = OptimConfig()
    trainer: TrainerConfig = TrainerConfig()
    cluster: ClusterConfig = ClusterConfig()
    check: CheckConfig = CheckConfig()
    eval: EvalConfig = EvalConfig()
    run: RunConfig = RunConfig()
    log: LogConfig = LogConfig()

    @property
    def is_supervised(self) -> bool:
        """Whether it trains on responses that the data holds, as SFT and DPO do."""
        return self.kind in supervised.SUPERVISED_KINDS

    @property
    def batch_size(self) -> int:
        """The rows of the data that a step takes."""
        return self.trainer.batch_size or self.rollout.prompts_per_step

    @property
    def sampled_sets(self) -> list[EvalSetConfig]:
        """The evaluation sets whose responses are sampled, and scored by a reward. In RL, all are."""
        has_reward = self.env.id or self.data.env_key or self.reward.function or self.reward.terms
        return [dataset for dataset in self.eval.datasets if not self.is_supervised or has_reward or dataset.env]

    @property
    def samples_to_train(self) -> bool:
        return not (self.is_supervised or self.rollout.load)

    @property
    def engine(self) -> Literal["auto", "torch", "vllm"]:
        """`rollout.engine`. With a base in nf4, `auto` can only be the torch engine."""
        return "torch" if self.rollout.engine == "auto" and self.model.quantization == "nf4" else self.rollout.engine

    def _defaults(self) -> dict[str, Any]:
        return super()._defaults() | supervised.KIND_DEFAULTS.get(self.kind, {})

    def rules(self, needs_data: bool = True) -> Rules:
        """The rules that need only the settings. Without `needs_data`, the caller brings prompts and rewards."""
        rollout, algorithm, distill, lora = self.rollout, self.algorithm, self.distill, self.model.lora
        yield from self.model.rules(has_env=bool(self.env.id))
        yield from self._kind_rules(needs_data)
        yield from self.model.quantization_rules(None if rollout.only else self.trainer.backend, rollout.engine)
        yield from self.data.rules(is_required=needs_data and not (self.env.id or rollout.load))
        yield from self.env.rules(self.data.env_key)
        yield from distill.rules(algorithm, rollout)
        yield from algorithm.rules()
        if needs_data and not self.is_supervised:
            yield from algorithm.batch_rules(rollout)
            yield from rollout.batch_rules()
        yield from self.critic.rules(algorithm.kl, has_teacher=distill.on)
        yield from self.optim.rules()
        yield from self.trainer.rules(rollout, has_lora=lora.rank > 0)
        if self.trainer.backend == "megatron" and self.model.gradient_checkpointing == "selective":
            yield (
                "model.gradient_checkpointing=selective needs trainer.backend=fsdp. For Megatron's own kind, set "
                "trainer.megatron.args.recompute_granularity=selective."
            )
        yield from self.eval.rules(rollout.frozen_groups)
        yield from rollout.rules(used_groups={*self.eval.engine_groups, distill.engine_group or ""})
        yield from self.reward.rules(rollout.max_new_tokens)
        yield from self.cluster.rules(rollout.max_staleness)
        yield from self.check.rules(rollout.on_policy)
        yield from self.run.rules(samples_only=rollout.only)
        yield from self.log.rules()

    def _kind_rules(self, needs_data: bool) -> Rules:
        yield from self.data.example_rules(self.kind)
        if not self.is_supervised:
            yield NoEffect("trainer.batch_size", condition="in RL. Set rollout.prompts_per_step, or kind=sft or dpo")
            return
        yield from supervised.kind_rules(self.kind, self.rollout)
        if self.kind == "dpo":
            yield from self.algorithm.pair_rules()
            if self.trainer.megatron.train_mtp:
                yield "trainer.megatron.train_mtp would learn the rejected responses too. Leave it unset with kind=dpo."
        if needs_data:
            if not self.data.train:
                yield f"data.train is not set. Name a file of rows with responses, which kind={self.kind} learns from."
            yield from supervised.sampling_rules(self.kind, self.eval, {dataset.name for dataset in self.sampled_sets})

    def function_rules(self, advantage: FunctionSignature, loss: FunctionSignature) -> Rules:
        """The rules that follow from what the run's advantage and loss ask for."""
        rollout, algorithm, distill, lora = self.rollout, self.algorithm, self.distill, self.model.lora
        yield from algorithm.advantage_rules(advantage, rollout, uses_rewards=not distill.only)
        yield from algorithm.loss_rules(loss, rollout.max_staleness > 0 and not self.critic.only, distill.on)
        if advantage.built_in and loss.built_in and ":" not in (rollout.filter or ""):
            yield NoEffect("algorithm.timeout_s", condition="without your own advantage, loss or filter")
        has_reference = algorithm.kl.coef > 0 or "reference_logprobs" in loss.takes
        # Under a new adapter, the base model is the reference.
        loads_reference = has_reference and bool(lora.init or not lora.rank)
        if not (loads_reference or "values" in advantage.takes or distill.teacher):
            yield NoEffect("trainer.megatron.offload", condition="with one model, which already makes room for engines")

    def machine_rules(
        self, groups: Collection[EngineGroupConfig], *, with_vllm: bool, on_gpu: bool, shares_tensors: bool
    ) -> Rules:
        """The rules that depend on the device, and on the groups of engines that would start there."""
        yield from self.rollout.engine_rules(groups, with_vllm=with_vllm, on_gpu=on_gpu, shares_tensors=shares_tensors)
        if with_vllm and groups:
            yield from self.eval.vllm_rules()
        if self.is_supervised and shares_tensors:
            yield NoEffect("check", condition=f"with kind={self.kind}, where the trainer's own tensors sample")
        yield from self.model.device_rules(on_gpu)

    def warnings(self) -> Iterator[str]:
        """About settings that are allowed, but probably not meant."""
        if unused := self._left_to_another_run():
            mode = "rollout.only" if self.rollout.only else "rollout.load"
            yield f"With {mode}, these have no effect: {', '.join(unused)}."
        yield from self.algorithm.kl.warnings()
        yield from self.rollout.warnings()

    def _left_to_another_run(self) -> list[str]:
        """A run that only samples and one that trains on its rollouts may share a config, so neither refuses these."""
        sections: list[str] = []
        if self.rollout.only:
            sections = ["algorithm", "distill", "critic", "optim", "check", "eval.every", "cluster.share_devices"]
            sections += [f"trainer.{key}" for key in ("backend", "workers", "micro_batch_tokens", "parallel")]
            sections += ["trainer.fsdp", "trainer.megatron", "model.flash_attn"]
            sections += ["model.gradient_checkpointing", "run.keep", "run.save_every", "run.save_in_background"]
            sections += [] if self.model.lora.init else ["model.lora"]
        elif self.rollout.load:
            engines = ("engine", "replicas", "tp", "engine_groups", "fp8", "vllm", "transport", "cache_tokens")
            sections = ["rollout.max_staleness", "rollout.filter", "rollout.max_oversampling"]
            sections += ["rollout.top_k", "rollout.top_p"]  # Each saved token has its own mask.
            if not (self.eval.datasets or self.distill.engine_group):
                sections += [f"rollout.{key}" for key in engines]
        derived = {"model.lora.alpha": 2.0 * self.model.lora.rank}
        derived |= dict.fromkeys(PLANNED_SWITCHES, False)
        changed = [key for key, value in self.changed_settings().items() if value != derived.get(key)]
        unused = [key for key in changed if within(key, *sections)]
        return [key for key in unused if key != "algorithm.timeout_s" or not self.rollout.filter]
