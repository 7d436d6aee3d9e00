"""The `openai` client against an episode's endpoint."""

import asyncio
import base64
import json
from contextlib import closing

import openai
import pytest
from scripted_chat import ADD, CALLS, QUESTION, converse

from rltrain.rollout.endpoint import Endpoint
from rltrain.rollout.policy import Limits

END = "<|im_end|>"


def with_client(answers, agent, turns=8):
    async def play(policy):
        with closing(Endpoint()) as endpoint:
            with endpoint.serving(policy) as url:
                assert url.startswith("http://127.0.0.1:")
                client = openai.OpenAI(
                    base_url=url, api_key="x", http_client=openai.DefaultHttpxClient(trust_env=False)
                )
                await asyncio.to_thread(agent, lambda **given: client.chat.completions.create(model="m", **given))
                assert [model.id for model in client.models.list()] == ["policy"]
            with client, pytest.raises(openai.NotFoundError, match="may be over"):
                client.chat.completions.create(model="m", messages=QUESTION)

    return converse("qwen3", answers, play, Limits(turns))


def test_a_call_and_its_result_make_one_segment_of_the_sampled_ids():
    def agent(create):
        first = create(messages=QUESTION, tools=[ADD])
        [call] = first.choices[0].message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": 1})
        assert (first.choices[0].finish_reason, first.usage.completion_tokens) == ("tool_calls", len(CALLS["qwen3"]))
        result = {"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": "1234"}]}
        last = create(messages=[*QUESTION, first.choices[0].message.model_dump(), result], tools=[ADD]).choices[0]
        assert (last.message.content, last.message.tool_calls, last.finish_reason) == ("ab", None, "stop")

    [segment], _, tokenizer = with_client([CALLS["qwen3"], [*"ab", END]], agent)
    assert "<tool_response>\n1234\n</tool_response>" in tokenizer.decode(segment.token_ids)


def test_streams_choices_stops_and_limits_work_and_the_run_keeps_its_temperature(caplog):
    def agent(create):
        assert "".join(chunk.choices[0].delta.content for chunk in create(messages=QUESTION, stream=True)) == "ab"
        both = create(messages=QUESTION, n=2, stop="c", max_tokens=7, temperature=0)
        assert [choice.message.content for choice in both.choices] == ["a", "b"]

    segments, engine, _ = with_client([[*"ab", END], "ac", "bc"], agent)
    sampling = engine.requests[-1].sampling
    assert (len(segments), sampling.max_new_tokens, sampling.stop_strings, sampling.temperature) == (3, 7, ("c",), 1)
    assert caplog.text.count("set temperature, to no effect") == 1


def test_what_cannot_be_served_is_a_bad_request_with_the_cause():
    def picture(url):
        return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]

    def agent(create):
        for given, cause in [
            ({"tools": [ADD], "tool_choice": "required"}, "cannot be forced"),
            ({"response_format": {"type": "json_object"}}, "cannot be forced"),
            ({"max_tokens": 0}, "above 0"),
            ({"messages": []}, "messages is empty"),
            ({"messages": picture("file:a.png")}, "data: URLs"),
            ({"messages": picture("data:image/png;base64," + base64.b64encode(b"x").decode())}, "cannot see"),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause):
                create(**{"messages": QUESTION, **given})
        create(messages=QUESTION)
        with pytest.raises(openai.BadRequestError, match=r"agent\.max_turns=1"):
            create(messages=QUESTION)

    assert len(with_client([["a", END]], agent, turns=1)[0]) == 1
