"""Every setting, with its type, default and meaning. docs/settings.md is generated from this file."""

from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from rltrain.config.section import Beta, Name, Section, Seed, Share, Text, Texts, as_list


class LoraConfig(Section):
    rank: NonNegativeInt = 0
    """0 trains all weights."""
    alpha: PositiveFloat | None = None
    """The adapter's output is scaled by alpha / rank. Unset: twice the rank."""
    target_modules: Texts = []
    """Names of the layers to adapt, such as `[q_proj, v_proj]`. Empty: every linear layer but the output head."""
    init: Text | None = None
    """A PEFT adapter's folder to start from. It decides the rank, alpha and layers."""


class ModelConfig(Section):
    path: Text | None = None
    """A Hugging Face model's name or folder, or a LoRA adapter's folder. Required."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """What the model computes in. Trained weights always have an fp32 master. `auto`: bfloat16 on a GPU that has it."""
    flash_attn: Literal["auto"] | bool = "auto"
    """Whether every model trains with flash-attn, whatever `NVTE_*` variables say. `auto`: wherever it can be had."""
    forward: Literal["auto", "tuned", "plain"] = "auto"
    """`auto` takes the tuned path if the model passes its check, else the plain one. `tuned` insists."""
    gradient_checkpointing: bool = False
    """Recompute each layer in the backward pass, to save memory."""
    freeze_embeddings: bool = False
    """Leave the token embedding and the output head untrained, as LoRA does by default."""
    trust_remote_code: bool = False
    """Allow a model that ships its own Python code to run it."""
    lora: LoraConfig = LoraConfig()


class ChatConfig(Section):
    system_prompt: Text | None = None
    """Put first in every prompt that has no system message of its own."""
    template: Text | None = None
    """A Jinja chat template, or a file that holds one, to replace the tokenizer's."""
    template_args: dict[str, Any] = {}
    """Variables for the template, such as `{enable_thinking: false}`. One that it never reads is refused."""


class DataConfig(Section):
    train: Texts = []
    """Files (JSONL, JSON, parquet, CSV, Excel), folders or Hub names. Empty: the environment's own tasks."""
    subset: Text | None = None
    """The configuration of a Hub data set, such as `main` for `openai/gsm8k`."""
    split: Text = "train"
    """Which split of a Hub data set, a folder or the environment's tasks."""
    prompt_key: Text | None = None
    """The column of prompts, as text or chat messages. Unset: `prompt`, `messages`, `question` or `problem`."""
    answer_key: Text | None = None
    """The column of answers; dots reach into it. Unset: `answer`, `ground_truth`, or where a peer keeps them."""
    shuffle: bool = True
    """Take the rows in a new order each epoch."""
    epochs: PositiveInt | None = None
    """Passes over the data, where `trainer.steps` is unset. An epoch's last batch may be short. Unset: 1."""
    max_prompt_tokens: PositiveInt | None = None
    """Rows whose rendered prompt, with its tools and images, is longer are left out, and counted in the log."""
    image_key: Text | None = None
    """The column of pictures, as files, bytes or lists of them. Unset: `images` or `image`."""
    max_image_side: PositiveInt | None = None
    """Pictures are scaled down until no side has more pixels."""
    env_key: Text | None = None
    """The column that names each row's environment: an id, or a name in `env.named`. A blank cell means `env.id`."""


class PartConfig(Section):
    """An environment or a tool. A bare id stands for one without arguments."""

    id: Text
    """A built-in id, or `file.py:name`."""
    args: dict[str, Any] = {}
    """Keyword arguments for its class."""

    @model_validator(mode="before")
    @classmethod
    def _from_bare_id(cls, given: Any) -> Any:
        return {"id": given} if isinstance(given, str) else given


class EnvConfig(Section):
    id: Text | None = None
    """A built-in id such as `gsm8k`, a registered one, or `file.py:Class`. Optional beside `reward.function`."""
    args: dict[str, Any] = {}
    """Keyword arguments for the environment's class."""
    named: dict[Name, PartConfig] = {}
    """More environments, as `{name: {id, args}}`, for the column `data.env_key` to choose from."""


class AgentConfig(Section):
    tools: Annotated[list[PartConfig], BeforeValidator(as_list)] = []
    """Tools beside the environment's own: `calculator`, `search`, `sql`, `python` or `file.py:name`."""
    call_format: Text = "auto"
    """How the policy writes a call: `qwen`, `llama`, or `file.py:name` of a parser. `auto`: as its template does."""
    max_turns: PositiveInt = 8
    """How often the policy may answer in one episode."""
    max_tokens: PositiveInt | None = None
    """The longest context, with prompt and observations. Unset: room for every turn, within the model's limit."""
    timeout_s: PositiveFloat | None = None
    """An episode is cut off after this long, waits for the engine included."""
    tool_timeout_s: PositiveFloat = 60.0
    """A call that takes longer is abandoned, and the policy is told so."""
    tool_concurrency: PositiveInt = 256
    """The most tool calls that run at once, over all episodes."""
    max_observation_chars: PositiveInt = 4000
    """A longer result loses its middle."""


class JudgeConfig(Section):
    base_url: Text
    """An OpenAI-compatible address, such as `http://127.0.0.1:8000/v1`."""
    model: Text
    """The model to ask for there."""
    prompt: Text | None = None
    """The question, or a file that holds it, with `{prompt}`, `{response}` and `{answer}`. Unset: is it correct?"""
    scale: PositiveFloat = 10.0
    """The judge's highest mark, which counts as 1."""
    api_key_env: Text = "OPENAI_API_KEY"
    """The environment variable that holds the key, if the server needs one."""
    concurrency: PositiveInt = 32
    """The most requests in flight."""
    args: dict[str, Any] = {}
    """More fields for each request, such as `{max_tokens: 256}`."""


class RewardTermConfig(Section):
    name: Name
    """It is logged, before weighting, as `reward/<name>`."""
    weight: float = 1.0
    """Its factor in the sum."""
    function: Text | None = None
    """As `reward.function`. With no `function`, `model` or `judge`, the term is the environment's score."""
    args: dict[str, Any] = {}
    """Extra keyword arguments for the function."""
    model: Text | None = None
    """A reward model: a sequence classifier with one output, by name or folder."""
    device: Text = "cpu"
    """Where the reward model runs, such as `cuda:0`."""
    judge: JudgeConfig | None = None
    """A language model that marks each answer."""


class LengthPenaltyConfig(Section):
    free_tokens: NonNegativeInt | None = None
    """An episode may sample so many tokens without a penalty. Unset: there is none."""
    full_tokens: PositiveInt | None = None
    """The penalty grows in a straight line up to this many. Unset: `rollout.max_new_tokens`."""
    coef: PositiveFloat = 1.0
    """The full penalty. Evaluation leaves it out."""


class RewardConfig(Section):
    function: Text | None = None
    """`file.py:name` or `module:name` of a function that replaces the environment's score."""
    args: dict[str, Any] = {}
    """Extra keyword arguments for the function."""
    terms: list[RewardTermConfig] = []
    """The parts of a weighted sum, which replaces the environment's score."""
    length_penalty: LengthPenaltyConfig = LengthPenaltyConfig()
    noise: NonNegativeFloat = 0.0
    """For tests: the deviation of seeded noise, which is added to each training reward and replaces a None."""
    timeout_s: Annotated[float, Field(gt=0, le=86400)] = 30.0
    """A call that takes longer is killed."""
    workers: PositiveInt = 2
    """How many calls of plain reward functions run at once, each in a process."""
    on_timeout: Literal["drop"] | float = "drop"
    """`drop` leaves the answer out of the baseline and the loss. A number is its score."""
    on_error: Literal["drop"] | float = "drop"
    """The same, for a reward that raises, crashes or returns something other than a finite number or None."""
    on_truncated: Literal["score", "drop"] | float = "score"
    """The same, for an episode cut off by a limit on tokens, turns or time. `score` treats it like any other."""
    max_failure_rate: Share = 0.5
    """A step fails when a larger share of its answers times out, errs or is dropped for its length. 1: never."""
    patience: PositiveInt = 3
    """After this many failed steps in a row, the run saves and stops."""


class EngineGroupConfig(Section):
    name: Name
    """Its engines are `<name>/0`, `<name>/1` and so on."""
    replicas: PositiveInt = 1
    """How many engines."""
    tp: PositiveInt = 1
    """Devices for each engine."""
    model: Text | None = None
    """Unset: `model.path`. In a group that is not frozen, another copy of the policy, such as a quantised one."""
    frozen: bool = False
    """Never receives weights, and serves only the evaluation sets that name it, or as `distill.engine_group`."""
    fp8: bool | None = None
    """Unset: `rollout.fp8`."""
    vllm: dict[str, Any] = {}
    """Engine arguments, on top of `rollout.vllm`."""


class RolloutConfig(Section):
    engine: Literal["auto", "torch", "vllm"] = "auto"
    """What samples. `auto`: vLLM on a GPU where it is installed, else torch."""
    replicas: PositiveInt | None = None
    """How many engines. Unset: enough to fill the GPUs that they share with the trainer, else 1."""
    tp: PositiveInt = 1
    """Devices for each engine, by tensor parallelism. Needs vLLM."""
    engine_groups: list[EngineGroupConfig] = []
    """Engines that differ from each other, in place of `replicas` and `tp`."""
    fp8: bool = False
    """Sample from weights quantised to FP8. Needs vLLM and a GPU that has it."""
    vllm: dict[str, Any] = {}
    """vLLM's own engine arguments, such as `{gpu_memory_utilization: 0.7}`."""
    transport: Literal["auto", "cpu"] = "auto"
    """How weights reach engines. `auto`: shared memory, else NCCL. `cpu`: through host memory and gloo."""
    on_policy: bool = False
    """Make sampler and trainer agree, and stop at the first step where they do not."""
    routing_replay: bool = False
    """For a mixture of experts: record the experts that the sampler chose, and have the policy train with the same."""
    prompts_per_step: PositiveInt = 32
    """Prompts in each step's batch."""
    group_size: PositiveInt = 8
    """Answers sampled for each prompt."""
    max_new_tokens: PositiveInt = 512
    """The longest answer; with several turns, of each."""
    function: Text | None = None
    """`file.py:name` of a function that plays each episode, in place of the built-in loop."""
    args: dict[str, Any] = {}
    """Extra keyword arguments for that function."""
    filter: Text | None = None
    """Which groups to train on: `varied` (their rewards differ) or `file.py:name`. Others are replaced."""
    max_oversampling: Annotated[float, Field(ge=1)] = 4.0
    """With a filter, a step samples at most this many times `prompts_per_step`, then trains on what it has."""
    temperature: PositiveFloat = 1.0
    """Applies to the sampler and to the trainer's log-probs alike."""
    stop: Texts = []
    """Strings that end an answer, beside the model's end tokens. The answer includes the string."""
    cache_tokens: PositiveInt | None = None
    """Each engine's key-value cache, in tokens. Unset: up to 2 GiB on a CPU; on a GPU, a quarter, or vLLM's choice."""
    max_staleness: NonNegativeInt = 0
    """How many steps old a sample may be. Above 0, the next batches are sampled while this one trains."""
    save: bool = False
    """Write each step's trajectories to `rollouts/step_N.parquet`."""
    only: bool = False
    """Sample, score and save, and do not train."""
    load: Text | None = None
    """A saved `rollouts` folder to train from, in place of sampling."""


class KlConfig(Section):
    coef: NonNegativeFloat = 0.0
    """The weight of the penalty for leaving the starting model. 0 needs no reference."""
    where: Literal["loss", "reward"] = Field("loss", alias="in")
    """Add the penalty to the loss, or take it from each token's reward."""
    estimator: Literal["k1", "k2", "k3"] = "k3"
    """With x = log(p / p_ref): x, x²/2, or exp(-x) - 1 + x."""
    cap: PositiveFloat | None = None
    """A token's estimate is cut off at this size, and then has no gradient."""


class AlgorithmConfig(Section):
    advantage: Text = "grpo"
    """`grpo`, `dr_grpo`, `rloo`, `maxrl`, `reinforce_pp`, `gae` (with a critic), or `file.py:name`."""
    normalize: bool | None = None
    """Divide by the group's deviation or mean, or whiten over the batch. Unset: on, but for `dr_grpo` and `rloo`."""
    gamma: Share = 1.0
    """The discount per token, for `gae` and `reinforce_pp`."""
    gae_lambda: Share = 1.0
    """GAE's lambda."""
    loss: Text = "ppo"
    """`ppo`, `gspo`, `cispo`, or `file.py:name`."""
    clip: PositiveFloat = 0.2
    """The ratio is clipped below at 1 - clip."""
    clip_high: PositiveFloat | None = None
    """The ratio is clipped above at 1 + clip_high. Unset: `clip`."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """Caps the ratio where the advantage is negative, for `ppo` and `gspo`."""
    entropy_coef: NonNegativeFloat = 0.0
    """The weight of the entropy bonus."""
    tis_cap: Annotated[float, Field(ge=1)] | None = 2.0
    """Each token is weighted by min(p_trainer / p_sampler, this). `null` turns the correction off."""
    aggregation: Literal["token_mean", "sequence_mean", "fixed_length"] = "token_mean"
    """Average over tokens, over trajectories, or over trajectories times `rollout.max_new_tokens`."""
    minibatch_size: PositiveInt | None = None
    """Prompts, with all their answers, in each optimizer step. Unset: the whole batch."""
    update_epochs: PositiveInt = 1
    """Passes over each step's batch."""
    kl: KlConfig = KlConfig()


class DistillConfig(Section):
    teacher: Text | None = None
    """A model with the policy's tokenizer, which the trainer's workers hold."""
    engine_group: Text | None = None
    """A frozen group of `rollout.engine_groups` that serves the teacher instead."""
    coef: PositiveFloat = 1.0
    """Each token's advantage gains this times log(p_teacher / p_policy)."""
    only: bool = False
    """Learn from the teacher alone. A reward is then optional, and only logged."""

    @property
    def on(self) -> bool:
        return bool(self.teacher or self.engine_group)


class CriticConfig(Section):
    path: Text | None = None
    """A model with the policy's tokenizer, or an earlier run's `critic` folder. Unset: `model.path`."""
    lr: NonNegativeFloat = 1e-5
    """The critic's peak learning rate. Its other settings are those of `model` and `optim`."""
    value_clip: PositiveFloat | None = 0.5
    """How far a value may move within a step and still lower the loss. `null`: no limit."""
    warmup_steps: NonNegativeInt = 0
    """Train only the critic for this many steps. The policy's schedule starts after them."""
    only: bool = False
    """Never train the policy."""


class OptimConfig(Section):
    lr: NonNegativeFloat | None = None
    """AdamW's peak learning rate. Unset: 1e-6, or 1e-5 with LoRA."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay, on every trained tensor."""
    max_grad_norm: PositiveFloat | None = 1.0
    """The gradient is scaled down to this norm. `null`: never."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate decays after warm-up. It changes once per step, not per mini-batch."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises to its peak."""
    warmup_ratio: Share = 0.0
    """The same, as a share of the run's steps, rounded down."""
    min_lr_ratio: Share = 0.0
    """The share of the peak that a decaying rate ends at."""


class ParallelConfig(Section):
    tp: PositiveInt = 1
    """Tensor parallelism: workers that divide each layer. Needs Megatron, as do `pp` and `ep`."""
    pp: PositiveInt = 1
    """Pipeline parallelism: workers that each hold some of the layers."""
    cp: PositiveInt = 1
    """Context parallelism: workers that divide each sequence."""
    ep: PositiveInt = 1
    """Expert parallelism: workers that each hold some of a layer's experts."""


class FsdpConfig(Section):
    shard_size: PositiveInt | None = None
    """Workers that hold one copy of the model between them, such as one node's. Unset: all."""
    reshard: bool = True
    """Free each layer's gathered weights after use. `false` gathers once per update: faster, if the model fits."""
    cpu_offload: bool = False
    """Keep weights, gradients and the optimizer in host memory, and bring each layer to the GPU as it is needed."""


class MegatronConfig(Section):
    sequence_parallel: bool = True
    """With `tp`, also divide the tokens between the matrix products. Models with experts need it."""
    virtual_stages: PositiveInt = 1
    """Stages on each pipeline worker. More than 1 interleaves them, which leaves the workers idle for less time."""
    stage_layers: list[PositiveInt] = []
    """How many layers each stage has, in the model's order. Empty: as even as can be."""
    expert_tp: PositiveInt = 1
    """Workers that divide each expert. `tp` does not."""
    offload: bool = False
    """Keep only one of the policy, the critic and the reference on the GPU at a time."""
    cpu_adam: bool = False
    """Keep the fp32 weights and AdamW's moments in host memory, and update them there."""
    train_mtp: bool = False
    """Also train the model's multi-token prediction layers. That does not change how the policy trains."""
    fp8: bool = False
    """Compute the layers' matrix products in FP8. Needs TransformerEngine and compute capability 8.9."""
    deepep: bool = False
    """Send tokens to their experts with DeepEP. Needs `ep`, the deep_ep package and compute capability 9.0."""
    args: dict[str, Any] = {}
    """Megatron's own settings for speed and memory, such as `{recompute_granularity: selective}`."""


class TrainerConfig(Section):
    backend: Literal["fsdp", "megatron"] = "fsdp"
    """What trains. `megatron` needs the extra of that name, and a model of a family that it knows."""
    workers: PositiveInt = 1
    """Training processes, each with a device."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto`: a CUDA GPU where there is one."""
    steps: PositiveInt | None = None
    """The run's length; the data repeats as needed. Unset: `data.epochs` decides."""
    micro_batch_tokens: PositiveInt | None = None
    """A worker's tokens per forward pass. It changes memory, not the gradient. Unset: 512 on a CPU, 8192 on a GPU."""
    parallel: ParallelConfig = ParallelConfig()
    fsdp: FsdpConfig = FsdpConfig()
    megatron: MegatronConfig = MegatronConfig()


class ClusterConfig(Section):
    address: Text | None = None
    """A Ray cluster to join, as `host:port` or `auto`. Unset: `RAY_ADDRESS`, else a private one if one is needed."""
    share_devices: Literal["auto"] | bool = "auto"
    """Whether trainer and engines take turns on the same devices. `auto`: unless `rollout.max_staleness` is set."""
    timeout_s: Annotated[float, Field(gt=0, le=604800)] = 1800.0
    """The longest wait for a worker's call, for an engine's start, or for a busy engine's next answer."""
    max_restarts: NonNegativeInt = 3
    """How often each engine may be restarted before the run stops."""


class CheckConfig(Section):
    max_logprob_gap: PositiveFloat | None = None
    """The limit on `logprob_gap`. Unset: 0.001 in float32 and 0.05 in bfloat16; more for experts and for FP8."""
    patience: PositiveInt = 3
    """After this many steps in a row over the limit, the run stops."""
    on_breach: Literal["stop", "warn"] = "stop"
    """`warn` goes on training."""


class EvalSetConfig(Section):
    name: Name
    """Its metrics are `eval/<name>/...`."""
    path: Texts = []
    """As `data.train`. Empty: the environment's own tasks."""
    subset: Text | None = None
    """As `data.subset`."""
    split: Text = "test"
    """As `data.split`."""
    limit: PositiveInt | None = None
    """Use only the first so many rows."""
    engine_group: Text | None = None
    """A frozen group of `rollout.engine_groups` that answers in the policy's place, as a baseline."""
    prompt_key: Text | None = None
    """Unset: `data.prompt_key`."""
    answer_key: Text | None = None
    """Unset: `data.answer_key`."""
    env: PartConfig | None = None
    """Its own environment, which alone poses and scores it. Unset: the run's environment and reward."""
    samples: PositiveInt = 1
    """Answers for each prompt."""
    pass_at: Annotated[list[PositiveInt], BeforeValidator(as_list)] = []
    """The values of k for pass@k, at most `samples`. Empty: 1 and `samples`, where that is more than 1."""
    pass_score: float = 1.0
    """The least reward that counts as a pass."""
    temperature: NonNegativeFloat | None = None
    """Unset: `eval.temperature`."""
    max_new_tokens: PositiveInt | None = None
    """Unset: `rollout.max_new_tokens`."""


class EvalConfig(Section):
    datasets: list[EvalSetConfig] = []
    """Scored before the first step and after the last."""
    every: NonNegativeInt = 0
    """Also score them every so many steps."""
    temperature: NonNegativeFloat = 0.0
    """0 takes the most likely token."""


class RunConfig(Section):
    dir: Text | None = None
    """The run's folder. Unset: one under `runs/`, named for the settings, so the same command finds it again."""
    save_every: NonNegativeInt = 50
    """Steps between checkpoints. The last step is always saved. 0: only that."""
    save_in_background: bool = False
    """Copy a checkpoint to host memory, and write it while training goes on."""
    time_limit_s: PositiveFloat | None = None
    """Save and stop before this much time has passed since the command began, with exit status 138."""
    keep: PositiveInt | None = None
    """Keep only the last so many checkpoints, and the best. Unset: keep all."""
    resume: Text = "auto"
    """`auto` continues the folder's run. `never` refuses to. A checkpoint's path forks it into this folder."""


class LogConfig(Section):
    tensorboard: bool = False
    """Also write metrics to `tensorboard/` in the run's folder. Needs the `tensorboard` extra."""
    wandb: Text | None = None
    """A Weights & Biases project to send metrics to. Needs the `wandb` extra."""


class Config(Section):
    """A whole run of `kind: language`."""

    kind: Literal["language"] = "language"
    """Or `control`, for games and robots, which has [settings of its own](control-settings.md)."""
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
