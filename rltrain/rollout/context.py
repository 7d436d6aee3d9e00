"""Keeps an episode's tokens exactly as the engine read and sampled them, while its agent deals in messages."""

from dataclasses import dataclass

import numpy as np

from rlgym.text.env import Message
from rltrain.models.chat import Chat, Rendered
from rltrain.models.chat_template import Schemas
from rltrain.models.chat_text import unescape
from rltrain.types import Completion, Segment, masks_or_blanks


@dataclass(frozen=True)
class TurnInput:
    """What the engine reads for one turn, and the segment that this continues, if any."""

    rendered: Rendered
    token_ids: list[int]
    continues: Segment | None
    place: int
    """Of its response among the messages."""


@dataclass(frozen=True)
class _Text:
    """A segment as text, to compare with what the chat template renders later."""

    prompt: str
    response: str
    """The last one, without its end, and escaped as `prompt` is."""
    end_text: str
    """What was sampled after it, where the template ends a turn with text and not with a token."""
    place: int

    def is_extended_in(self, messages: list[Message]) -> bool:
        """Whether the agent has added to the response, which would then go on past its end token."""
        content = (messages[self.place].get("content") or "").strip() if self.place < len(messages) else ""
        response = unescape(self.response).strip()
        return content.startswith(response) and content != response

    def rest_of(self, text: str) -> str | None:
        """None if `text` says otherwise. Templates trim or pad a response, which does not count."""
        after = text.removeprefix(self.prompt).lstrip()
        if not (text.startswith(self.prompt) and after.startswith(self.response.strip())):
            return None
        rest = after.removeprefix(self.response.strip())
        if self.end_text:
            rest, end = rest.lstrip(), self.end_text.lstrip()
            return rest.removeprefix(end) if rest.startswith(end) else None
        return rest.removeprefix(self.response[len(self.response.rstrip()) :])


class Context:
    """The segments of one episode, built turn by turn.

    A turn continues a segment if its rendered text begins with all that the segment says. Only the rest is encoded.
    Otherwise the template or the agent has rewritten the past, and the turn starts a segment in which it is all given.
    """

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self.segments: list[Segment] = []
        self._texts: list[_Text] = []
        self._sampled: dict[str, str] = {}
        """From each response as it was written to its escaped form."""

    def prepare(self, messages: list[Message], tools: Schemas) -> TurnInput:
        chat, rendered = self._chat, self._chat.render(messages, tools, self._sampled)
        longest_first = sorted(zip(self.segments, self._texts, strict=True), key=lambda pair: -len(pair[0].token_ids))
        for segment, text in longest_first:
            rest, last = text.rest_of(rendered.text), int(segment.token_ids[-1])
            ended = last in chat.stop_ids
            if not rest or last in chat.reserved_ids or (ended and text.is_extended_in(messages)):
                continue
            if rendered.images[: len(segment.images)] == segment.images:
                token_ids = segment.token_ids.tolist() + chat.tokenize_rest(rest, ended)
                return TurnInput(rendered, token_ids, segment, len(messages))
        return TurnInput(rendered, chat.tokenize(rendered.text), None, len(messages))

    def record(self, turn: TurnInput, completion: Completion) -> str:
        """Adds what was sampled for the turn, and returns it as it was written."""
        segment = completion.segment(turn.token_ids, turn.rendered.images)
        chat, ids = self._chat, completion.token_ids
        written = chat.written(ids)
        self._sampled[written] = chat.escape_sampled(written, ids)
        text = _Text(turn.rendered.text, self._sampled[written], chat.end_text_of(ids), turn.place)
        # Of two turns that continue one segment at once, only the first to finish still finds it.
        place = next((i for i, known in enumerate(self.segments) if known is turn.continues), None)
        if place is None:
            self.segments.append(segment)
            self._texts.append(text)
        else:
            self.segments[place], self._texts[place] = _joined(self.segments[place], segment), text
        return written


def _joined(old: Segment, new: Segment) -> Segment:
    """`new` holds `old` as part of its prompt."""
    known, experts = len(old.token_ids), new.experts
    if old.experts is not None and experts is not None:
        experts = np.concatenate([old.experts[: known - 1], experts[known - 1 :]])
    masks = None
    if old.sampling_masks is not None or new.sampling_masks is not None:
        masks = np.concatenate([masks_or_blanks(old), masks_or_blanks(new)[known:]])
    return Segment(
        new.token_ids,
        np.concatenate([old.loss_mask, new.loss_mask[known:]]),
        np.concatenate([old.logprobs, new.logprobs[known:]]),
        np.concatenate([old.versions, new.versions[known:]]),
        experts=experts,
        images=new.images,
        sampling_masks=masks,
    )
