"""Reads requests and writes responses in the format of OpenAI's chat completions."""

import base64
import json
import secrets
import time
from dataclasses import dataclass
from typing import Any

from rlgym.text.env import Message
from rltrain.data.tool_use import standard_message, standard_schema
from rltrain.rollout.remote_policy import Reply

MODELS = {"object": "list", "data": [{"id": "policy", "object": "model", "created": 0, "owned_by": "rltrain"}]}

_READ = {"model", "messages", "tools", "tool_choice", "max_tokens", "max_completion_tokens", "stop", "n", "stream"}
_HARMLESS = {"response_format", "stream_options", "user", "metadata", "store"}


@dataclass(frozen=True)
class ChatRequest:
    """A request for a chat completion. `unused` names its fields that have no effect."""

    model: str
    messages: list[Message]
    tools: list[dict[str, Any]]
    max_tokens: int | None
    stop: list[str]
    n: int
    stream: bool
    unused: list[str]


def read_request(given: dict[str, Any]) -> ChatRequest:
    """Raises ValueError for what would force tokens on the policy: training needs the distribution it sampled from."""
    body = {name: value for name, value in given.items() if value is not None}
    if (choice := body.get("tool_choice", "auto")) not in ("auto", "none"):
        raise ValueError('tool_choice should be "auto" or "none": a policy in training cannot be forced')
    if body.get("response_format", {}).get("type", "text") != "text":
        raise ValueError("response_format is not supported: a policy in training cannot be forced")
    if not body.get("messages"):
        raise ValueError("messages is empty")
    limit, count, stop = body.get("max_completion_tokens", body.get("max_tokens")), body.get("n", 1), body.get("stop")
    if not all(isinstance(number, int) and number > 0 for number in (count, 1 if limit is None else limit)):
        raise ValueError("n and max_tokens should be whole numbers above 0")
    stops = [stop] if isinstance(stop, str) else stop or []
    if not all(isinstance(text, str) and text for text in stops):
        raise ValueError("stop should be strings that are not empty")
    return ChatRequest(
        model=body.get("model", "policy"),
        messages=[_read_message(message) for message in body["messages"]],
        tools=[] if choice == "none" else list(map(standard_schema, body.get("tools", []))),
        max_tokens=limit,
        stop=stops,
        n=count,
        stream=bool(body.get("stream")),
        unused=sorted(body.keys() - _READ - _HARMLESS),
    )


def _read_message(given: Message) -> Message:
    message = standard_message(given)
    parts = message["content"]
    parts = [{"type": "text", "text": parts}] if isinstance(parts, str) else parts
    message["content"] = "".join(part["text"] if part["type"] == "text" else "<image>" for part in parts)
    if images := [_read_image(part) for part in parts if part["type"] != "text"]:
        message["images"] = images
    return message


def _read_image(part: dict[str, Any]) -> bytes:
    url = part.get("image_url", {}).get("url", "")
    if not url.startswith("data:"):
        raise ValueError("a message's parts should be text, or images as data: URLs")
    return base64.b64decode(url.partition(",")[2])


def write_completion(request: ChatRequest, replies: list[Reply]) -> dict[str, Any]:
    given, sampled = replies[0].prompt_tokens, sum(reply.sampled_tokens for reply in replies)
    return {
        "id": f"chatcmpl-{secrets.token_hex(8)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [{"index": index, **_choice(reply, request.stop)} for index, reply in enumerate(replies)],
        "usage": {"prompt_tokens": given, "completion_tokens": sampled, "total_tokens": given + sampled},
    }


def write_stream(request: ChatRequest, replies: list[Reply]) -> str:
    """All in one chunk."""
    chunk: dict[str, Any] = write_completion(request, replies) | {"object": "chat.completion.chunk"}
    for choice in chunk["choices"]:
        choice["delta"] = choice.pop("message")
        for index, call in enumerate(choice["delta"].get("tool_calls", ())):
            call["index"] = index
    return f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"


def _choice(reply: Reply, stops: list[str]) -> dict[str, Any]:
    message = dict(reply.message)
    reason = "stop"
    if "tool_calls" in message:
        reason = "tool_calls"
        message["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
            for call in message["tool_calls"]
        ]
    for stop in stops:  # OpenAI's responses leave it out.
        message["content"] = message["content"].removesuffix(stop)
    return {"message": message, "finish_reason": "length" if reply.stop_reason.cut_off else reason, "logprobs": None}
