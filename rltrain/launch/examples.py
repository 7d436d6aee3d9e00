"""Tokenises the examples of SFT or DPO, and names and counts the rows that cannot be trained."""

import hashlib
import logging
from collections.abc import Sequence
from typing import Any, overload

import numpy as np

from rltrain.config.schema.data import DataConfig
from rltrain.data import hub
from rltrain.data.conversations import Conversation
from rltrain.data.fingerprint import of_rows
from rltrain.data.large import DRAWS, FEWEST_USABLE, with_stand_ins
from rltrain.data.layouts import Side
from rltrain.errors import InputError, RunStoppedError
from rltrain.launch.example_rows import BadRow, ExampleRows, ReadRow, by_cause, none_usable
from rltrain.launch.mask_display import show_example
from rltrain.launch.saved_rollouts import SavedRollouts
from rltrain.learning.examples import Example, ExampleTokenizer, ExampleTokens, as_example, prompt_length
from rltrain.memory.terms import Workload
from rltrain.models.chat import Chat
from rltrain.models.chat_masks import MaskedTokens
from rltrain.models.image_processor import image_settings
from rltrain.models.loading import ModelInfo

log = logging.getLogger(__name__)

_NAMED_COLUMNS = 12


class Examples(Sequence[Example]):
    """The examples of the rows that can be trained. `row` of their trajectories is the index among all rows.

    Of large data a sample is checked at the start, and item i is made when it is asked for: from row i or, where that
    cannot be trained, from another that depends on i alone. So batches stay full, and a resumed run gets the same ones.
    """

    def __init__(self, rows: ExampleRows, chat: Chat, model: ModelInfo, data: DataConfig) -> None:
        self._rows, self._chat, self._model, self._data = rows, chat, model, data
        self._tokenizer = ExampleTokenizer(chat, model, data.max_tokens, data.max_prompt_tokens)
        self.is_large = rows.is_large
        for source in rows.sources:
            if isinstance(source, SavedRollouts):
                source.check_vocabulary(chat.tokenizer.get_vocab())
        self._checked: dict[int, ExampleTokens] = {}
        self._first = self._check()
        self._numbers = list(self._checked)
        segments = [segment for tokens in self._checked.values() for side in tokens for segment in side]
        self.longest = max(len(segment.token_ids) for segment in segments)
        """Of the checked rows' segments."""
        self.longest_prompt = max(prompt_length(tokens[0]) for tokens in self._checked.values())
        self._most_trained = max(int(segment.loss_mask.sum()) for segment in segments)
        self.images = list(dict.fromkeys(image for segment in segments for image in segment.images))
        self.has_images = bool(self.images)

    def _check(self) -> ReadRow:
        """Tokenises the rows to check, and returns the first that can be trained."""
        rows, first, bad, is_templated = self._rows, None, [], False
        encoded: dict[object, bytes] = {}
        for index in rows.to_check():
            row = rows.read(index, encoded)
            if isinstance(row, BadRow):
                bad.append(row)
            elif isinstance(tokens := self._tokenize(row), BadRow):
                bad.append(tokens)
            else:
                self._checked[index], first = tokens, first or row
                is_templated = is_templated or any(map(self._is_taken_as_it_is, row.sides))
        if first is None:
            raise none_usable(rows.name, bad)
        total = len(bad) + len(self._checked)
        if self.is_large and len(self._checked) < FEWEST_USABLE * total:
            raise InputError(f"{rows.name}: nearly none of the {total:,} checked rows can be used.\n{by_cause(bad)}")
        if self._chat.config.templated and not (is_templated or rows.is_held_out):
            raise InputError("chat.templated has no effect: no row of data.train holds the chat template's tokens.")
        if bad:
            what = "cannot use" if self.is_large else "left out"
            log.warning(
                f"{rows.name}: {what} {len(bad):,} of {total:,} {'checked ' * self.is_large}rows.\n{by_cause(bad)}"
            )
        return first

    def _is_taken_as_it_is(self, side: Side) -> bool:
        messages = side.messages if isinstance(side, Conversation) else [{"role": "user", "content": side.text}]
        return bool(self._chat.config.templated) and self._chat.takes_as_it_is(messages)

    def _tokenize(self, row: ReadRow) -> ExampleTokens | BadRow:
        try:
            if row.sides:
                return self._tokenizer.tokenize(row.sides)
            segments = [MaskedTokens(ids.copy(), mask.copy(), images) for ids, mask, images in row.sampled]
            self._tokenizer.check((segments,))
            for segment in segments:
                self._check_sampled(segment)
            return (segments,)
        except ValueError as error:
            return BadRow(row.number, row.place, str(error))

    def _check_sampled(self, segment: MaskedTokens) -> None:
        """Another model of the same tokenizer may have sampled it, or the same model under another template."""
        chat, vision, ids = self._chat, self._model.vision, segment.token_ids
        if segment.images and not vision:
            raise ValueError("it has images, which this model cannot see")
        if vision and sum(map(vision.length, segment.images)) != np.count_nonzero(ids == vision.placeholder_id):
            raise ValueError("its images fill other tokens than this model's processor gives them")
        if (last := chat.decode([int(ids[-1])])) in chat.template.special and int(ids[-1]) not in chat.stop_ids:
            raise ValueError(f"it ends in a token that does not end this model's turn: {last}")
        prompt = chat.decode(ids[: prompt_length([segment])].tolist())
        if not (chat.template.adds_nothing or chat.config.templated or chat.template.has_written(prompt)):
            raise ValueError(
                "another chat template wrote its prompt. Set chat.template to that of the run that sampled"
            )

    def __len__(self) -> int:
        return len(self._rows) if self.is_large else len(self._numbers)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        chosen = range(len(self))[index]
        return self._example(chosen) if isinstance(chosen, int) else list(map(self._example, chosen))

    def _example(self, index: int) -> Example:
        if not self.is_large:
            return as_example(self._checked[self._numbers[index]], self._numbers[index])
        for number in with_stand_ins(index, len(self)):
            try:
                row = self._rows.read(number, {})
            except InputError as error:  # Of a row that its file's reader finds damaged only now.
                place, _, cause = str(error).partition(": ")
                row = BadRow(number, place, cause)
            if not isinstance(tokens := row if isinstance(row, BadRow) else self._tokenize(row), BadRow):
                return as_example(tokens, number)
            if number == index and "than data.max_" not in tokens.cause:  # The user's own limits may leave out many.
                log.warning(f"{tokens} Another row is used in its place.")
        raise RunStoppedError(f"None of {DRAWS} rows drawn from {self._rows.name} can be used. One of them: {tokens}")

    @property
    def checked(self) -> Sequence[Example]:
        """Those that were tokenised at the start."""
        return [as_example(tokens, row) for row, tokens in self._checked.items()] if self.is_large else self

    def replaced(self, indices: Sequence[int], examples: Sequence[Example]) -> int:
        """How many of the examples at those indices stand in for a row that cannot be trained."""
        pairs = zip(indices, examples, strict=True)
        return sum(example[0].row != index for index, example in pairs) if self.is_large else 0

    def fingerprint(self) -> str:
        """Changes when the tokens, the masks, the images or their order do."""
        digest = hashlib.sha256()
        for segment in (segment for tokens in self._checked.values() for side in tokens for segment in side):
            digest.update(b"".join([segment.token_ids.astype("<i4").tobytes(), segment.loss_mask.tobytes()]))
            digest.update(b"".join(segment.images))
        unchecked: dict[str, Any] = {}
        if self.is_large:  # The limits decide which of those rows get stand-ins.
            limits = [len(self), self._data.max_tokens, self._data.max_prompt_tokens, self._data.max_image_side]
            unchecked = {"files": [source.digest() for source in self._rows.sources], "limits": limits}
        revisions = hub.revisions(self._rows.paths) if self.is_large else {}
        return f"{digest.hexdigest()[:16]}-{of_rows([unchecked, revisions])}"

    def workload(self) -> Workload:
        """For the memory plan. Large data is likely to have longer rows than the checked ones."""
        likely = self._data.max_tokens or 2 * self.longest
        length = min(likely, self._tokenizer.limit.tokens) if self.is_large else self.longest
        prompt = max(1, length - self._most_trained * length // self.longest)
        return Workload(prompt, length, certain=self.longest, has_images=self.has_images)

    def image_settings(self) -> dict[str, Any]:
        """For the exported processor. Empty if the model is shown no images."""
        vision = self._model.vision
        return image_settings(vision, self.images, self._data.max_image_side) if vision and self.images else {}

    def describe(self) -> str:
        """How many there are, and the first with its mask."""
        first, lines = (
            self._first,
            [f"{len(self):,} {'pair' if self._rows.paired else 'example'}{'s' * (len(self) > 1)}."],
        )
        if self.is_large:
            lines.append(
                f"{len(self._rows.to_check()):,} were checked now, and the others are as their steps come. One that "
                "cannot be trained is replaced by another, and counted in data/replaced_rows."
            )
        source = f", from {_quoted(first.columns)}" if first.columns else ""
        unread = f" and without {_quoted(first.other_columns)}" if first.other_columns else ""
        lines.append(f"The first, as the model sees it ({first.place}{source}{unread}):")
        return f"{' '.join(lines)}\n{show_example(self._checked[first.number], self._chat.decode)}"


def _quoted(columns: Sequence[str]) -> str:
    return ", ".join(f'"{column:.40}"' for column in columns[:_NAMED_COLUMNS]) + " ..." * (
        len(columns) > _NAMED_COLUMNS
    )
