"""Tokenises a run's prompts, and checks them against the tokenizer and config of each model that will read them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import torch

from rltrain.config.schema import Config
from rltrain.config.schema.model import LoraConfig
from rltrain.data import hub
from rltrain.data.fingerprint import of_rows
from rltrain.data.large import FEWEST_USABLE, LazyPrompts
from rltrain.data.prompts import MAX_PROMPT_CHARACTERS, Prompt, TokenizedPrompt, fingerprint, tokenize, tokenize_prompt
from rltrain.distributed.ray_runtime import named_address
from rltrain.errors import InputError, RunStoppedError
from rltrain.launch.inputs import Inputs
from rltrain.memory.terms import Workload
from rltrain.models.chat import Chat
from rltrain.models.image_processor import image_settings
from rltrain.models.loading import ModelInfo, inspect_model

log = logging.getLogger(__name__)

_OBSERVATION_TOKENS = 1024
"""Room for what follows each response, where `agent.max_tokens` is unset."""
_VLLM_ROOM = 2**14
"""For a prompt of large data, at least. vLLM does not start unless its cache holds the longest context it may get."""


@dataclass(frozen=True)
class PromptSet:
    """The tokenised prompts of the training data or of one evaluation set, with their lengths."""

    prompts: list[TokenizedPrompt]
    """Of large data, those that were checked."""
    chat: Chat
    max_new_tokens: int
    max_length: int
    """The longest context that an episode may reach."""
    longest: int = 0
    """Of the prompts. Of large data, the longest that there is room for."""
    likely_longest: int = 0
    likely_length: int = 0
    """The same two, for an estimate of memory. Of large data, they go by the rows that were checked."""


class Prompts:
    """A run's training and evaluation prompts, tokenised and checked. It loads no weights."""

    def __init__(self, config: Config, inputs: Inputs) -> None:
        assert config.model.path
        self._config, self._inputs, path = config, inputs, config.model.path
        self.model = self._inspect(path, config.model.lora)
        self.chat = chat = self._chat(self.model, is_policy=True)
        groups = {group.name: group for group in config.rollout.engine_groups}
        teaching = config.distill.engine_group
        copies = [("rollout.engine_groups", g.model) for g in groups.values() if not g.frozen or g.name == teaching]
        others = [("critic.path", config.critic.path), ("distill.teacher", config.distill.teacher), *copies]
        self._readers = [(key, self._inspect(other), other) for key, other in others if other]

        name, new = "The checked rows of data.train" if inputs.large else "data.train", config.rollout.max_new_tokens
        self.training = self._read(name, inputs.train, new, chat, self.model, path, is_sample=bool(inputs.large))
        self.train: Sequence[TokenizedPrompt] = self.training.prompts
        if inputs.large:
            self.train = LazyPrompts(inputs.large, self.training.prompts, self._admit)
            log.info(
                f"data.train has {len(self.train):,} rows, so {len(inputs.train):,} were checked now, and the others "
                "are as their steps come. One that cannot be trained is replaced by another, and counted in "
                "data/replaced_rows."
            )

        self.evaluation: dict[str, PromptSet] = {}
        for dataset in config.sampled_sets:
            own_path = groups[dataset.engine_group].model if dataset.engine_group else None
            model = self._inspect(own_path) if own_path else self.model
            rendered, new = inputs.evaluation[dataset.name], dataset.max_new_tokens or config.rollout.max_new_tokens
            own_chat = self._chat(model, is_policy=False) if own_path else chat
            self.evaluation[dataset.name] = self._read(dataset.name, rendered, new, own_chat, model, own_path or path)

        rows = [item for items in (inputs.train, *inputs.evaluation.values()) for item in items]
        must_be_used = config.chat.templated and rows and not config.is_supervised
        if must_be_used and not any(chat.takes_as_it_is(item.messages) for item in rows):
            raise InputError(
                "chat.templated has no effect: no prompt holds the chat template's tokens. To give the model plain "
                "text as it is, set chat.template to {{ messages[0].content }}."
            )

        for key, model, other in self._readers:
            if model.tokenizer.get_vocab() != chat.tokenizer.get_vocab():
                raise InputError(f"{key}: {other} has another tokenizer than the policy.")
            self._check_reader(key, self.training, model, other)

    def fingerprint(self) -> str | None:
        """Of the training prompts as the model sees them, and then of all that a reward may read."""
        prompts = self.train
        if isinstance(prompts, LazyPrompts):  # That covers whole files, but a data set on the Hub only by its size.
            return f"{prompts.fingerprint()}-{of_rows([hub.revisions(self._config.data.train)])}"
        return f"{fingerprint(prompts)}-{of_rows(prompt.task.row for prompt in prompts)}" if prompts else None

    def workload(self) -> Workload:
        """For the memory plan. Saved rollouts, and prompts that are longer than the checked ones, are met later."""
        evaluated = max(self._sets(None), key=lambda one: one.likely_length)
        given = evaluated if self._config.rollout.only else self.training
        prompt = max(1, given.likely_longest)
        length = max(given.likely_length, prompt + 1) if given.prompts else prompt + given.max_new_tokens
        checked = max((len(one.token_ids) for one in given.prompts), default=1)
        certain = min(length, checked + given.max_new_tokens)
        groups = [None, *self._config.rollout.frozen_groups]
        has_images = any(message.get("images") for one in given.prompts for message in one.messages)
        return Workload(prompt, length, certain, 1 + max(map(self.max_length, groups)), has_images)

    def max_length(self, engine_group: str | None) -> int:
        """Of the whole contexts that a frozen group or, for None, the policy may get."""
        return max((given.max_length for given in self._sets(engine_group)), default=0)

    def _sets(self, engine_group: str | None) -> list[PromptSet]:
        names = [dataset.name for dataset in self._config.sampled_sets if dataset.engine_group == engine_group]
        trains = engine_group in (None, self._config.distill.engine_group)
        return [*([self.training] if trains else []), *(self.evaluation[name] for name in names)]

    def images(self) -> list[bytes]:
        """In the policy's prompts."""
        prompts = (prompt for given in self._sets(None) for prompt in given.prompts)
        return [image for prompt in prompts for message in prompt.messages for image in message.get("images", ())]

    def image_settings(self) -> dict[str, Any]:
        """For the exported processor. Empty if the model is shown no images."""
        images = self.images()
        may_come_later = self._config.rollout.load or self._inputs.has_turns(self._inputs.train)
        if not (self.model.vision and (images or may_come_later)):
            return {}
        return image_settings(self.model.vision, images, self._config.data.max_image_side)

    def _inspect(self, path: str, lora: LoraConfig | None = None) -> ModelInfo:
        model = inspect_model(path, self._config.model.trust_remote_code, lora)
        if self._config.distill.engine_group and model.context_length:
            # An engine scores a context by sampling a token after it.
            return replace(model, context_length=model.context_length - 1)
        return model

    def _chat(self, model: ModelInfo, is_policy: bool) -> Chat:
        config = self._config.chat
        if not is_policy:
            config = config.model_copy(update={"template": None, "template_args": {}})
        return Chat(model.tokenizer, config, model.stop_ids, model.vision, self._config.agent.call_format)

    def _read(
        self,
        name: str,
        rendered: Sequence[Prompt],
        new: int,
        chat: Chat,
        model: ModelInfo,
        path: str,
        is_sample: bool = False,
    ) -> PromptSet:
        if not rendered:
            return PromptSet([], chat, new, new)
        limit = self._config.data.max_prompt_tokens
        prompts = tokenize(name, rendered, chat.encode, limit)
        for item in rendered:
            _check_nothing_appended(item, chat)
        likely = longest = max(len(prompt.token_ids) for prompt in prompts)
        if is_sample:
            if len(prompts) < FEWEST_USABLE * len(rendered):
                raise InputError(
                    f"{name}: nearly all are over data.max_prompt_tokens={limit}. Raise it, or filter them."
                )
            longest = self._room(longest, new)
            likely = min(longest, limit or 2 * likely)
        has_turns = self._inputs.has_turns(rendered)
        length, likely_length = (self._episode_length(size, new, model, has_turns) for size in (longest, likely))
        if length <= longest:
            raise InputError(
                f"{name}: the longest prompt has {longest} tokens, which leaves none of agent.max_tokens={length}. "
                "Raise that, or set data.max_prompt_tokens."
            )
        read = PromptSet(prompts, chat, new, length, longest, likely, likely_length)
        self._check_fits(read, model, path)
        return read

    def _episode_length(self, longest: int, new: int, model: ModelInfo, has_turns: bool) -> int:
        if not has_turns:
            return longest + new
        agent = self._config.agent
        roomy = longest + agent.max_turns * (new + _OBSERVATION_TOKENS)
        limits = [roomy, model.context_length or roomy, model.rescales_after or roomy]
        return agent.max_tokens or max(min(limits), longest + new)

    def _trainable(self, longest: int, new: int) -> int:
        """The longest prompt that a small file could have beside these rows."""
        agent, models = self._config.agent, [self.model, *(model for _, model, _ in self._readers)]
        contexts = [size for model in models for size in (model.context_length, model.rescales_after)]
        limits = [size - new for size in contexts if size and size > longest]
        return min([MAX_PROMPT_CHARACTERS, *limits, *([agent.max_tokens - 1] if agent.max_tokens else [])])

    def _room(self, longest: int, new: int) -> int:
        """For prompts that are yet to be seen."""
        limit, cache = self._config.data.max_prompt_tokens, self._config.rollout.cache_tokens
        reserved = max(2 * longest, _VLLM_ROOM) if _may_use_vllm(self._config) else None
        limits = [self._trainable(longest, new), limit or reserved, cache and cache - new]
        return max(longest, min(filter(None, limits)))

    def _admit(self, row: int, item: Prompt) -> TokenizedPrompt | None:
        """Puts a row of large data through the checks that the sample passed."""
        prompt, room = tokenize_prompt(row, item, self.chat.encode), self.training.longest
        _check_nothing_appended(item, self.chat)
        length, limit = len(prompt.token_ids), self._config.data.max_prompt_tokens
        if limit and length > limit:
            return None
        if room < length <= self._trainable(room, self.training.max_new_tokens):
            raise RunStoppedError(
                f"{item.place}: the prompt has {length} tokens, and the engines were started with room for {room}. "
                "Set data.max_prompt_tokens, within any rollout.cache_tokens: higher to train such rows, or lower to "
                "leave them out."
            )
        try:
            if length > room:
                raise InputError(f"the prompt has {length} tokens, and an episode has room for {room}.")
            alone = replace(self.training, prompts=[prompt])
            for key, model, path in [("model.path", self.model, str(self._config.model.path)), *self._readers]:
                self._check_reader(key, alone, model, path)
        except InputError as error:
            raise InputError(f"{item.place}: {error}") from None
        return prompt

    def _check_reader(self, key: str, given: PromptSet, model: ModelInfo, path: str) -> None:
        """Of a model that reads the policy's tokens."""
        if not model.vision and any(message.get("images") for prompt in given.prompts for message in prompt.messages):
            raise InputError(f"{key}: {path} cannot see the images in the prompts.")
        if given.prompts:
            self._check_fits(given, model, path)

    def _check_fits(self, given: PromptSet, model: ModelInfo, path: str) -> None:
        prompts = [prompt.token_ids for prompt in given.prompts]
        longest, new = given.longest, given.max_new_tokens
        if model.context_length and given.max_length > model.context_length:
            if given.max_length != longest + new:
                raise InputError(
                    f"An episode may reach {given.max_length} tokens, but {path} reads {model.context_length}. "
                    "Set agent.max_tokens no higher."
                )
            raise InputError(
                f"The longest prompt has {longest} tokens and rollout.max_new_tokens is {new}, but {path} reads "
                f"{model.context_length} in all. Lower rollout.max_new_tokens, or set data.max_prompt_tokens."
            )
        if model.rescales_after and min(map(len, prompts)) <= model.rescales_after < given.max_length:
            raise InputError(
                f"{path} changes its position encoding past {model.rescales_after} tokens, so sampler and trainer "
                "would disagree. Keep below that with rollout.max_new_tokens and data.max_prompt_tokens."
            )
        if (highest := max(int(ids.max()) for ids in prompts)) >= model.vocabulary:
            raise InputError(f"A prompt has the token id {highest}, but {path} has only {model.vocabulary} embeddings.")


def _check_nothing_appended(item: Prompt, chat: Chat) -> None:
    if item.messages != item.task.messages and chat.takes_as_it_is(item.task.messages):
        given, rendered = item.task.messages[-1]["content"], item.messages[-1]["content"]
        if rendered.startswith(given) and (added := rendered.removeprefix(given).strip()):
            raise InputError(
                f"{item.place}: the prompt is templated already, so what the environment appends would stand in the "
                f"model's own turn: {added!r:.120}. Put that into the prompt, or give the prompt as messages."
            )


def _may_use_vllm(config: Config) -> bool:
    """Before a cluster is joined, which may have GPUs where this machine has none."""
    if config.engine != "auto":
        return config.engine == "vllm"
    may_have_gpu = config.trainer.device != "cpu" and (
        torch.cuda.is_available() or bool(named_address(config.cluster.address))
    )
    return may_have_gpu and find_spec("vllm") is not None
