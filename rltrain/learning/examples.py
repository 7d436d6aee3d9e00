"""Examples, which are what one row gives SFT or DPO: their tokens, and the checks that these must pass."""

from collections.abc import Sequence
from typing import Any

from rltrain.config.schema.data import DataConfig
from rltrain.data.layouts import EQUAL, ExampleKeys, RowLayout, Side
from rltrain.data.rows import read_object
from rltrain.errors import InputError
from rltrain.models.chat import Chat
from rltrain.models.chat_masks import MaskedTokens, Masker, TokenLimit
from rltrain.models.loading import ModelInfo
from rltrain.types import StopReason, Trajectory

Example = tuple[Trajectory, ...]
"""One trajectory for SFT. For DPO, the chosen one and the rejected one."""
ExampleTokens = tuple[list[MaskedTokens], ...]
"""The segments of each."""


class ExampleTokenizer:
    """Tokenises examples for one model. Raises ValueError with a cause, and any detail after a colon."""

    def __init__(self, chat: Chat, model: ModelInfo, max_tokens: int | None, max_prompt_tokens: int | None) -> None:
        limits = [
            (max_tokens, f"data.max_tokens={max_tokens}"),
            (model.context_length, f"the model's context of {model.context_length}"),
            (model.rescales_after, f"the {model.rescales_after} tokens past which the model rescales its positions"),
        ]
        self.limit = min((TokenLimit(size, name) for size, name in limits if size), default=TokenLimit(2**31, "2^31"))
        self._masker, self._vocabulary = Masker(chat, self.limit), model.vocabulary
        self._max_prompt_tokens = max_prompt_tokens

    def tokenize(self, sides: Sequence[Side]) -> ExampleTokens:
        tokens = tuple(map(self._masker.tokenize, sides))
        self.check(tokens)
        return tokens

    def check(self, tokens: ExampleTokens) -> None:
        for side in tokens:
            self.limit.check(max(len(segment.token_ids) for segment in side))
            if (limit := self._max_prompt_tokens) and (size := prompt_length(side)) > limit:
                raise ValueError(f"its prompt is longer than data.max_prompt_tokens={limit}: {size:,} tokens")
            if (highest := max(int(segment.token_ids.max()) for segment in side)) >= self._vocabulary:
                raise ValueError(f"it has a token past the model's {self._vocabulary} embeddings: id {highest}")
        # A template may trim away all that they differ in.
        if len(tokens) == 2 and len({b"".join(part.token_ids.tobytes() for part in side) for side in tokens}) == 1:
            raise ValueError(EQUAL)


def prompt_length(side: Sequence[MaskedTokens]) -> int:
    """The tokens before the first that is trained."""
    return int(side[0].loss_mask.argmax())


def as_example(tokens: ExampleTokens, row: int) -> Example:
    return tuple(Trajectory([part.segment() for part in side], None, StopReason.STOP, row, row) for side in tokens)


def examples_of(given: Any, paired: bool, chat: Chat, model: ModelInfo, data: DataConfig) -> list[Example]:
    """For a loop of one's own, which gets an example for every row, or an error."""
    if isinstance(given, list | tuple) and not given:
        return []
    if isinstance(given, str):
        raise InputError("tokenize: rows should be a list of conversations, not a text.")
    keys, tokenizer, examples = ExampleKeys(), ExampleTokenizer(chat, model, None, None), []
    encoded: dict[object, bytes] = {}
    for index, row in enumerate(read_object(given, "rows", "train", None, keys)):
        if {"role", "content"} <= row.values.keys():
            raise InputError("tokenize: rows should be a list of conversations. For one, write [messages].")
        try:
            sides = RowLayout(row, keys, data.max_image_side, encoded).sides(paired)
            examples.append(as_example(tokenizer.tokenize(sides), index))
        except ValueError as error:
            raise InputError(f"rows[{index}]: {str(error).rstrip('.')}.") from None
        for trajectory, side in zip(examples[-1], sides, strict=True):
            trajectory.response = side.response
    return examples
