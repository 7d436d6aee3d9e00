"""Tokenises a run's prompts, and checks them against the tokenizer and config of each model that will read them."""

from dataclasses import dataclass

from rltrain.commands.inputs import Inputs
from rltrain.config.schema import Config
from rltrain.data.prompts import Prompt, tokenize
from rltrain.errors import InputError
from rltrain.models.chat import Chat
from rltrain.models.loading import ModelInfo, inspect_model


@dataclass(frozen=True)
class PromptSet:
    prompts: list[Prompt]
    chat: Chat


class Prompts:
    """Loads no weights."""

    def __init__(self, config: Config, inputs: Inputs) -> None:
        assert config.model.path
        self._config, path, limit = config, config.model.path, config.data.max_prompt_tokens
        self.model = self._inspect(path)
        self.chat = chat = Chat(self.model.tokenizer, config.chat, self.model.stop_ids)
        self.train = tokenize("data.train", inputs.train, chat.encode, limit) if inputs.train else []
        self._check_fits(self.train, self.model, path)

        groups = {group.name: group for group in config.rollout.engine_groups}
        self.evaluation: dict[str, PromptSet] = {}
        for dataset in config.eval.datasets:
            own_path = groups[dataset.engine_group].model if dataset.engine_group else None
            model, own_chat = self.model, chat
            if own_path:
                model = self._inspect(own_path)
                without_template = config.chat.model_copy(update={"template": None, "template_args": {}})
                own_chat = Chat(model.tokenizer, without_template, model.stop_ids)
            prompts = tokenize(dataset.name, inputs.evaluation[dataset.name], own_chat.encode, limit)
            self._check_fits(prompts, model, own_path or path)
            self.evaluation[dataset.name] = PromptSet(prompts, own_chat)

        copies = [("rollout.engine_groups", group.model) for group in groups.values() if not group.frozen]
        for key, other in [("critic.path", config.critic.path), *copies]:
            if other:
                if (model := self._inspect(other)).tokenizer.get_vocab() != chat.tokenizer.get_vocab():
                    raise InputError(f"{key}: {other} has another tokenizer than the policy.")
                self._check_fits(self.train, model, other)

    def longest(self, engine_group: str | None) -> int:
        """Of the prompts that a frozen group reads or, for None, the policy."""
        names = [dataset.name for dataset in self._config.eval.datasets if dataset.engine_group == engine_group]
        sets = [[] if engine_group else self.train, *(self.evaluation[name].prompts for name in names)]
        return max((len(prompt.token_ids) for prompts in sets for prompt in prompts), default=0)

    def _inspect(self, path: str) -> ModelInfo:
        return inspect_model(path, self._config.model.trust_remote_code)

    def _check_fits(self, given: list[Prompt], model: ModelInfo, path: str) -> None:
        prompts = [prompt.token_ids for prompt in given]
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
