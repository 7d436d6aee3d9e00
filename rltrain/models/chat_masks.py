"""Tokenises conversations into segments in which only the responses, with their ends, are in the loss mask.

Each response follows the very tokens that sampling would give the model for the messages before it. It joins the
segment so far if those begin with that segment, and else starts another.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jinja2 import TemplateError
from numpy.typing import NDArray

from rltrain.data.conversations import Conversation, Document
from rltrain.data.prompts import MAX_PROMPT_CHARACTERS
from rltrain.errors import describe
from rltrain.models.chat import Chat
from rltrain.models.chat_responses import ResponseWriter, end_tokens, eos_token, with_reasoning, without_end
from rltrain.types import Images, Segment

_ANCHOR = 256
"""How many characters before a text may bear on its tokens."""


class MaskedTokens(NamedTuple):
    """A segment that was written and not sampled, without the arrays that only a sampler fills."""

    token_ids: NDArray[np.int32]
    loss_mask: NDArray[np.bool_]
    images: Images = ()

    def segment(self) -> Segment:
        size = len(self.token_ids)
        return Segment(self.token_ids, self.loss_mask, np.zeros(size), np.full(size, -1), images=self.images)


class TokenLimit(NamedTuple):
    """The most tokens that a segment may have."""

    tokens: int
    name: str
    """As messages call it, such as `data.max_tokens=512`."""

    def check(self, count: int, is_all: bool = True) -> None:
        if count > self.tokens:
            raise ValueError(f"it is longer than {self.name}: {'' if is_all else 'over '}{count:,} tokens")


class Masker:
    """Tokenises what SFT and DPO train on. Raises ValueError with a cause, and any detail after a colon."""

    def __init__(self, chat: Chat, limit: TokenLimit) -> None:
        self._chat, self._limit = chat.with_own_calls(), limit

    def tokenize(self, given: Conversation | Document) -> list[MaskedTokens]:
        texts = [given.text] if isinstance(given, Document) else [message["content"] for message in given.messages]
        if (size := sum(map(len, texts))) > MAX_PROMPT_CHARACTERS:
            raise ValueError(f"it is over the limit of {MAX_PROMPT_CHARACTERS:,} characters: {size:,}")
        try:
            return [self._document(given)] if isinstance(given, Document) else list(self._conversation(given))
        except TemplateError as error:
            raise ValueError(f"the chat template refuses it: {error!s:.200}") from None
        except ValueError:
            raise
        except Exception as error:  # A template may raise anything.
            raise ValueError(f"it cannot be rendered: {describe(error)}") from None

    def _conversation(self, given: Conversation) -> Iterator[MaskedTokens]:
        chat = self._chat.with_template_args(given.template_args) if given.template_args else self._chat
        messages, writer = (
            [with_reasoning(message, chat) for message in given.messages],
            ResponseWriter(chat, given.tools),
        )
        chat.check_templated(messages[: given.trained[0]])
        ids: list[int] = []
        mask: list[bool] = []
        images: Images = ()
        last_prompt, text = None, ""
        for place in given.trained:
            prompt = chat.render(messages[:place], given.tools)
            if prompt.text == last_prompt:
                raise ValueError("the chat template leaves out its later turns")
            response = writer.write(messages[:place], prompt.text, messages[place])
            if ids and prompt.text.startswith(text):
                context = self._following(text, prompt.text[len(text) :])
            else:
                if ids:
                    yield _masked(ids, mask, images)
                ids, mask, context = [], [], chat.tokenize(prompt.text)
            trained = self._following(prompt.text, response.text) + self._ids_of(response.end)
            ids += context + trained
            mask += [False] * len(context) + [True] * len(trained)
            last_prompt, text, images = prompt.text, prompt.text + response.text + response.end, prompt.images
            self._limit.check(len(ids), is_all=place == given.trained[-1])
        yield _masked(ids, mask, images)

    def _document(self, given: Document) -> MaskedTokens:
        chat, ends = self._chat, end_tokens(self._chat)
        as_prompt = [{"role": "user", "content": given.text}]
        if chat.config.system_prompt:
            raise ValueError("it is plain text, which has no place for chat.system_prompt")
        try:
            chat.check_templated(as_prompt)
        except ValueError:
            raise ValueError(
                "its text has been through a chat template, so the user's turns would be trained too. Give it as "
                "messages, or set chat.templated=true to train it as it is"
            ) from None
        text = without_end(given.text, ends)
        end = given.text[len(text) :].strip() or eos_token(chat)
        prompt, rest = text[: given.given], text[given.given :]
        if not chat.takes_as_it_is(as_prompt):
            prompt, rest = chat.escaper.escape([prompt, rest])
        start = chat.tokenizer.bos_token
        ids = chat.escaper.encode(prompt or rest, not (start and (prompt or rest).startswith(start)))
        ids = ids[:-1] if len(ids) > 1 and ids[-1] == chat.tokenizer.eos_token_id and not prompt else ids
        untrained = len(ids) if prompt else 1  # Nothing predicts the first token.
        ids += (self._following(prompt, rest) if prompt else []) + self._ids_of(end)
        if len(ids) < 2:
            raise ValueError("its text is empty")
        self._limit.check(len(ids))
        return _masked(ids, [place >= untrained for place in range(len(ids))], ())

    def _following(self, before: str, text: str) -> list[int]:
        """The ids of `text` behind those of `before`, which are fixed: the model cannot merge a token with its prompt.

        A tokenizer may put a space before a text that stands alone, so this one is given something to follow.
        """
        encode = self._chat.escaper.encode
        for anchor in (before[-_ANCHOR:], "0", "\n"):
            given, whole = encode(anchor, False), encode(anchor + text, False)
            if whole[: len(given)] == given:
                return whole[len(given) :]
        return encode(text, False)

    def _ids_of(self, end: str) -> list[int]:
        return [self._chat.template.added[end]] if end else []


def _masked(ids: list[int], mask: list[bool], images: Images) -> MaskedTokens:
    return MaskedTokens(np.array(ids, np.int32), np.array(mask, np.bool_), images)
