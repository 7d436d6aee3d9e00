"""Scores conversations with a sequence classifier. Only its worker process imports this."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from rltrain.errors import InputError, describe
from rltrain.models.bitsandbytes_import import import_bitsandbytes
from rltrain.models.chat_template import Template
from rltrain.models.chat_text import Escaper
from rltrain.models.downloads import loading
from rltrain.models.quantization import stored_quantization
from rltrain.rewards.call import RewardCall
from rltrain.user_code.failures import TooLongError

_BATCH_TOKENS = 8192


class RewardModel:
    """A sequence classifier whose one logit is the score.

    A group is a batch. Batching whatever is waiting would make the scores' rounding depend on timing.
    """

    per_group = True
    is_async = False

    def __init__(self, key: str, path: str, device: str) -> None:
        try:
            self._device = torch.zeros(1, device=device).device
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"{key}.device: cannot use {device}. {describe(error)}") from None
        dtype = torch.float32 if self._device.type == "cpu" else "auto"
        try:
            with loading(path):
                if stored_quantization(AutoConfig.from_pretrained(path, trust_remote_code=False)):
                    import_bitsandbytes()
                self._tokenizer: Any = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
                loaded: Any = AutoModelForSequenceClassification.from_pretrained(
                    path, dtype=dtype, trust_remote_code=False, output_loading_info=True
                )
        except InputError as error:
            raise InputError(f"{key}.model: {error}") from None
        model, report = loaded
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"{key}.model: {path} is not a trained sequence classifier. It lacks {missing[0]}.")
        if model.config.num_labels != 1:
            raise InputError(f"{key}.model: {path} has {model.config.num_labels} outputs. A reward model has one.")
        if len(self._tokenizer) <= len(self._tokenizer.all_special_ids):
            raise InputError(f"{key}.model: {path} has no tokenizer files. Save the tokenizer beside the model.")
        self._model, text = model.to(self._device).eval(), model.config.get_text_config()
        if getattr(text, "attn_logit_softcapping", None):  # transformers 5.17 would use SDPA, which leaves the cap out.
            model.set_attn_implementation("eager")
        self._pad_id: int | None = getattr(text, "pad_token_id", None)
        limits = self._tokenizer.model_max_length, getattr(text, "max_position_embeddings", None)
        self._limit: int = min(limit for limit in limits if limit)
        self._template = Template(self._tokenizer, {}, datetime.now())
        self._escaper = Escaper(self._tokenizer, self._template)

    def __call__(self, calls: Sequence[RewardCall]) -> list[float | Exception]:
        results: dict[int, float | Exception] = {}
        inputs = {}
        for i, call in enumerate(calls):
            try:
                inputs[i] = self._encode(call)
            except Exception as error:  # A template may raise anything.
                results[i] = error
        waiting = sorted(inputs, key=lambda i: -len(inputs[i]["input_ids"]))
        while waiting:
            # A causal classifier finds each row's end by the pad id, and takes no batch without one.
            size = 1 if self._pad_id is None else max(1, _BATCH_TOKENS // len(inputs[waiting[0]]["input_ids"]))
            batch, waiting = waiting[:size], waiting[size:]
            results.update(zip(batch, self._forward([inputs[i] for i in batch]), strict=True))
        return [results[i] for i in range(len(calls))]

    def _encode(self, call: RewardCall) -> dict[str, list[int]]:
        """As text, whatever it spells: a response must not write a turn of the user's that praises it."""
        if self._template.source:
            messages = [{k: v for k, v in m.items() if k != "images"} for m in call.conversation]
            text = self._template.apply(list(map(self._escaper.escape_message, messages)), prompts=False)
            ids = self._escaper.encode(text, add_special_tokens=False)
            encoded = {"input_ids": ids, "attention_mask": [1] * len(ids)}
        else:
            before = "\n\n".join(message["content"] for message in call.conversation[:-1])
            encoded = self._tokenizer(
                before, call.response, split_special_tokens=True, return_attention_mask=True, verbose=False
            )
        if (length := len(encoded["input_ids"])) > self._limit:
            # Cutting it would reward a response for a part that the model never read.
            raise TooLongError(
                f"the conversation has {length} tokens, and the reward model reads at most {self._limit}"
            )
        return dict(encoded)

    @torch.inference_mode()
    def _forward(self, rows: list[dict[str, list[int]]]) -> list[float]:
        width, batch = len(rows[0]["input_ids"]), {}
        for name in rows[0]:
            fill = self._pad_id if name == "input_ids" else 0
            padded = [[*row[name], *[fill] * (width - len(row[name]))] for row in rows]
            batch[name] = torch.tensor(padded, device=self._device)
        scores: list[float] = self._model(**batch).logits[:, 0].float().tolist()
        return scores
