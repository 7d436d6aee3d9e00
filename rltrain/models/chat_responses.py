"""An assistant's message as the model would have to write it after a given prompt, asked of the chat template.

Most templates write a finished conversation as the prompt and then the response. Some write the earlier turns otherwise
once it is there, some open or close the reasoning in the prompt alone, and some drop the reasoning from every turn.
"""

import re
from typing import NamedTuple

from rlgym.text.env import Message
from rltrain.models.chat import Chat, opened_reasoning
from rltrain.models.chat_template import QUESTION, REASONING_TAG, RESPONSE, Schemas
from rltrain.models.chat_text import unescape

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_CLOSED_REASONING = re.compile(rf"(?:(?=[<\[]/)(?:{REASONING_TAG.pattern})|<channel\|>)\s*\Z")
_UNSHOWN_REASONING = {
    "</think>": ("<think>\n", "\n</think>\n\n"),
    "<channel|>": ("<|channel>thought\n", "\n<channel|>"),
}
"""What models write around their reasoning, by the tag at which their templates cut it off."""
_TAIL = 64


class Response(NamedTuple):
    """A turn of the model's. Its text is escaped, as `Rendered.text` is."""

    text: str
    end: str
    """The token that ends it. Empty where the template ends a turn with text."""


def with_reasoning(message: Message, chat: Chat) -> Message:
    """With any reasoning under each of the keys that templates read it from.

    Reasoning in the content is moved there if the template would put its own tags around it a second time.
    """
    plain, text = {key: item for key, item in message.items() if key not in _REASONING_KEYS}, _reasoning(message)
    if message["role"] == "assistant" and not text and "</think>" in (content := message["content"]):
        is_opened = _own_opening(content) == "<think>" or chat.opening()
        if is_opened and chat.template.repeats_reasoning_tags:
            text, _, answer = content.lstrip().removeprefix("<think>").partition("</think>")
            text, plain["content"] = text.strip(), answer.lstrip("\n")
    return plain | dict.fromkeys(_REASONING_KEYS, text) if text else plain


def _reasoning(message: Message) -> str:
    texts = (message.get(key) for key in _REASONING_KEYS)
    return next((text for text in texts if isinstance(text, str) and text.strip()), "")


class ResponseWriter:
    """Writes responses under one chat template. Raises ValueError for one that the model could not write whole."""

    def __init__(self, chat: Chat, tools: Schemas) -> None:
        self._chat, self._tools = chat, tools
        self._ends = end_tokens(chat)

    def write(self, context: list[Message], prompt: str, message: Message) -> Response:
        """`prompt` is what `Chat.render` makes of `context`."""
        chat, is_as_given = self._chat, self._chat.takes_as_it_is(context)
        if is_as_given or chat.template.adds_nothing:  # Such data often spells its own end token.
            message = message | {"content": without_end(message["content"], self._ends)}
        _check_reasoning(prompt, message)
        if len(calls := message.get("tool_calls", ())) > 1:
            fewer = message | {"tool_calls": calls[:-1]}
            if self._alone(message) == self._alone(fewer):
                raise ValueError("the chat template writes only one call of a turn. Give each call its own turn")
        if chat.template.source and not is_as_given:
            whole = chat.render_finished([*context, message], self._tools)
            if whole.startswith(prompt) and (response := self._if_whole(whole[len(prompt) :], message)):
                return response
        if chat.template.source:
            header, turn = _after_question(chat.render([QUESTION], self._tools).text), self._alone(message)
            fits = turn.startswith(header) and _reasoning_mark(header) == _reasoning_mark(prompt)
            if fits and (response := self._if_whole(turn[len(header) :], message)):
                return response
        if response := self._if_whole(self._assembled(prompt, message), message):
            return response
        raise ValueError("the chat template leaves out part of a response, such as the text beside a call")

    def _alone(self, message: Message) -> str:
        """The turn with its header, as the response to a single question."""
        text = _after_question(self._chat.render_finished([QUESTION, message], self._tools))
        return text if self._chat.template.source else text.removeprefix("\n\n")

    def _assembled(self, prompt: str, message: Message) -> str:
        """The message's own text, with what the template writes for its calls and its end."""
        escaped, mark = self._chat.escaper.escape_message(message), RESPONSE["content"]
        reasoning, content = self._reasoning_and_answer(prompt, escaped)
        header, is_shown, _ = self._alone(RESPONSE).partition(mark)
        if not is_shown:
            return reasoning + content
        bare = {key: item for key, item in message.items() if key not in _REASONING_KEYS}
        turn = self._alone(bare | {"content": mark if content else ""})
        if not turn.startswith(header.rstrip()):
            raise ValueError("the chat template begins a response otherwise than its prompt does")
        turn = turn.removeprefix(header if turn.startswith(header) else header.rstrip())
        return reasoning + turn.replace(mark, content, 1)

    def _reasoning_and_answer(self, prompt: str, message: Message) -> tuple[str, str]:
        """The first has its tags, but for one that the prompt ends in."""
        template, reasoning, content = self._chat.template, _reasoning(message).strip(), message["content"]
        own = _own_opening(content)
        if opening := opened_reasoning(prompt[-_TAIL:]):
            closing = _closing_of(opening.strip())
            if own and own != opening.strip():
                reasoning, _, content = content.lstrip().removeprefix(own).partition(_closing_of(own))
                reasoning, content = reasoning.strip(), content.lstrip()
            elif closing in content and not reasoning:
                rest = content.lstrip().removeprefix(own) if own else content
                thought, _, content = rest.removeprefix(opening[len(opening.rstrip()) :]).partition(closing)
                answer = content.lstrip()
                return thought + closing + content.removesuffix(answer), answer
            usual = _UNSHOWN_REASONING[closing][1] if closing in _UNSHOWN_REASONING else closing
            return reasoning + (template.end_of_reasoning if closing in template.end_of_reasoning else usual), content
        if own and _CLOSED_REASONING.search(prompt[-_TAIL:]):  # Then there is nothing between its tags.
            return "", content.partition(_closing_of(own))[2].lstrip()
        if not reasoning:
            return "", content
        for closing, (before, after) in _UNSHOWN_REASONING.items():
            if closing in template.source:
                return before + reasoning + after, content
        raise ValueError("the chat template has no place for its reasoning. Put that into the content, or remove it")

    def _if_whole(self, turn: str, message: Message) -> Response | None:
        """The turn up to its end, unless some of the message is missing from that."""
        response = self._ended(turn, bool(message.get("tool_calls")))
        names = [call["function"]["name"] for call in message.get("tool_calls", ())]
        written = "".join(unescape(response.text).split())
        parts = [*REASONING_TAG.split(message["content"]), *REASONING_TAG.split(_reasoning(message)), *names]
        return response if all("".join(part.split()) in written for part in parts) else None

    def _ended(self, turn: str, has_calls: bool) -> Response:
        template = self._chat.template
        if template.end_text and not any(end in turn for end in self._ends):
            turn += "" if turn.rstrip().endswith(template.end_text.strip()) else template.after_last_turn(False)
            if (place := turn.rfind(template.end_text)) >= 0:
                return Response(turn[: place + len(template.end_text)], "")
        # GLM's turns have no end but the beginning of the next.
        if found := self._first_end(turn) or self._first_end(turn + template.after_last_turn(has_calls)):
            return found
        return Response(turn, eos_token(self._chat))

    def _first_end(self, text: str) -> Response | None:
        place, end = min(((text.index(end), end) for end in self._ends if end in text), default=(0, ""))
        return Response(text[:place], end) if end else None


def end_tokens(chat: Chat) -> list[str]:
    """The spellings of the tokens at which sampling stops."""
    tokens = chat.tokenizer.convert_ids_to_tokens(sorted(chat.stop_ids - chat.reserved_ids))
    return [token for token in tokens if token in chat.template.added]


def eos_token(chat: Chat) -> str:
    """For a text that the template gives no end."""
    if not (ends := end_tokens(chat)):
        raise ValueError("the model has no end token, so it could not learn to stop. Give its tokenizer an eos_token")
    return str(chat.tokenizer.eos_token) if chat.tokenizer.eos_token in ends else ends[0]


def without_end(text: str, ends: list[str]) -> str:
    return next((text.rstrip().removesuffix(end) for end in ends if text.rstrip().endswith(end)), text)


def _check_reasoning(prompt: str, message: Message) -> None:
    content, thought = message["content"], ""
    if own := _own_opening(content):
        thought, closing, _ = content.lstrip().removeprefix(own).partition(_closing_of(own))
        if not closing:
            raise ValueError(f"a response opens its reasoning with {own}, and never closes it")
    if (thought.strip() or _reasoning(message)) and _CLOSED_REASONING.search(prompt[-_TAIL:]):
        raise ValueError(
            "it has reasoning, which the chat template's prompt switches off. Switch it on in chat.template_args, as "
            "with {enable_thinking: true}"
        )


def _own_opening(content: str) -> str:
    """The tag by which a message's text begins with reasoning, if it does."""
    found = REASONING_TAG.match(content.lstrip())
    return found[0] if found and found[0][1] != "/" else ""


def _closing_of(opening: str) -> str:
    return f"{opening[0]}/{opening[1:]}" if REASONING_TAG.fullmatch(opening) else "<channel|>"


def _reasoning_mark(prompt: str) -> str:
    closed = _CLOSED_REASONING.search(prompt[-_TAIL:])
    return closed[0] if closed else opened_reasoning(prompt[-_TAIL:])


def _after_question(text: str) -> str:
    return text.partition(QUESTION["content"])[2]
