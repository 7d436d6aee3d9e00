"""Training sees exactly the tokens that the engine read and sampled, whatever the chat template makes of them."""

import asyncio
import json

import pytest
import tiny
import torch
from scripted_chat import ADD, CALLS, ENDS, ODD_ENDS, QUESTION, THOUGHT, converse, tokenizer_for

from rltrain.config.schema.data import ChatConfig
from rltrain.engines.torch import TorchEngine
from rltrain.errors import InputError
from rltrain.models.chat import Chat
from rltrain.rollout.policy import LimitError, Limits
from rltrain.runs import rollout_files
from rltrain.types import StopReason

CODE = tiny.SUPPORT / "agent_code.py"
"""Templates that refuse a system prompt, drop results, refuse results, and read tools from elsewhere."""


async def two_turns(policy):
    first = await policy.chat(QUESTION)
    await policy.chat([*QUESTION, first.message, {"role": "user", "content": "Sure?"}])


@pytest.mark.parametrize("name", ENDS)
def test_training_sees_the_sampled_ids_and_the_templates_tokens_between_turns_masked(name):
    [segment], engine, tokenizer = converse(name, [["a", "b", ENDS[name]], ["c", ENDS[name]]], two_turns)
    a, b, c, ab, end = tokenizer.convert_tokens_to_ids(["a", "b", "c", "ab", ENDS[name]])
    assert tokenizer.encode("ab") == [ab]
    assert [segment.token_ids[i] for i in segment.sampled_positions] == [a, b, end, c, end]
    assert segment.token_ids.tolist() == [*engine.requests[1].token_ids, c, end]
    said = [*QUESTION, {"role": "assistant", "content": "ab"}, {"role": "user", "content": "Sure?"}]
    whole = tokenizer.apply_chat_template(said, tokenize=False, add_generation_prompt=True)
    assert tokenizer.decode(segment.token_ids) == f"{whole}c{ENDS[name]}"
    assert [(p, v) == (0.0, -1) for p, v in zip(segment.logprobs, segment.versions, strict=True)] == [
        not sampled for sampled in segment.loss_mask
    ]


def test_a_template_that_drops_earlier_reasoning_splits_the_trajectory():
    answers = [[*THOUGHT, "c", "<|im_end|>"], ["b", "<|im_end|>"]]
    (first, second), _, tokenizer = converse("qwen3", answers, two_turns)
    assert "<think>\nab\n</think>" in tokenizer.decode(first.token_ids)
    assert "think" not in tokenizer.decode(second.token_ids) and "assistant\nc<|" in tokenizer.decode(second.token_ids)
    assert (sum(first.loss_mask), sum(second.loss_mask)) == (10, 2)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_in_the_policys_own_spacing_stays_in_one_segment(name):
    async def agent(policy):
        reply = await policy.chat(QUESTION, [ADD])
        [call] = reply.message["tool_calls"]
        assert call["function"] == {"name": "add", "arguments": {"a": 1}}
        await policy.chat([*QUESTION, reply.message, {"role": "tool", "content": "1234"}], [ADD])

    [segment], _, tokenizer = converse(name, [CALLS[name], ["c", ENDS[name]]], agent)
    given = tokenizer.decode(
        [t for t, sampled in zip(segment.token_ids, segment.loss_mask, strict=True) if not sampled]
    )
    assert "Adds." in given and "1234" in given
    assert f"{CALLS[name][-1]}{ENDS[name]}" not in tokenizer.decode(segment.token_ids)


@pytest.mark.parametrize("name", ODD_ENDS)
def test_the_policy_sees_tools_and_results_whatever_its_template_does_with_them(name):
    async def agent(policy):
        reply = await policy.chat(QUESTION, [ADD])
        await policy.chat([*QUESTION, reply.message, {"role": "tool", "content": "1234"}], [ADD])

    _, engine, tokenizer = converse(name, [[*CALLS["smollm2"][:-1], ODD_ENDS[name]], ["c", ODD_ENDS[name]]], agent)
    assert all(text in tokenizer.decode(engine.requests[1].token_ids) for text in ("Adds.", "What is it?", "1234"))


@pytest.mark.parametrize(("call_format", "syntax"), [("auto", '{"name": "tool"'), ("qwen", "<function=")])
def test_a_guessed_format_never_leaves_the_template_asking_for_calls_that_it_cannot_read(call_format, syntax):
    chat = Chat(tokenizer_for("qwen3_coder"), ChatConfig(), frozenset(), call_format=call_format)
    text = chat.render(QUESTION, [ADD]).text
    assert [shown for shown in ('{"name": "tool"', "<function=") if shown in text] == [syntax]


def test_a_call_that_the_agent_edited_is_shown_as_edited():
    async def agent(policy):
        message = (await policy.chat(QUESTION, [ADD])).message
        message["tool_calls"][0]["function"]["arguments"] = {"a": 77}
        await policy.chat([*QUESTION, message, {"role": "tool", "content": "1234"}], [ADD])

    (_, second), _, tokenizer = converse("qwen2_5", [CALLS["qwen2_5"], ["c", "<|im_end|>"]], agent)
    assert '{"a": 77}' in tokenizer.decode(second.token_ids)


def test_two_turns_that_continue_one_context_at_once_train_its_tokens_once():
    async def agent(policy):
        past = [*QUESTION, (await policy.chat(QUESTION)).message]
        await asyncio.gather(*(policy.chat([*past, {"role": "user", "content": text}]) for text in "xy"))

    (first, second), _, _ = converse("qwen2_5", [[*text, "<|im_end|>"] for text in ("ab", "b", "c")], agent)
    assert (sum(first.loss_mask), sum(second.loss_mask)) == (5, 2)
    assert (first.token_ids[: first.sampled_positions[2]] == second.token_ids[: first.sampled_positions[2]]).all()


@pytest.mark.parametrize("answer", ["ab", "b", ""])
def test_an_answer_that_the_agent_edited_is_context_and_no_longer_trained_there(answer):
    async def agent(policy):
        await policy.chat(QUESTION)
        await policy.chat([*QUESTION, {"role": "assistant", "content": "bb"}, *QUESTION])

    (_, second), _, tokenizer = converse("qwen2_5", [[*answer, "<|im_end|>"], ["c", "<|im_end|>"]], agent)
    assert "assistant\nbb<|im_end|>" in tokenizer.decode(second.token_ids) and sum(second.loss_mask) == 2


def test_a_turn_gets_only_the_tokens_that_the_episode_has_left():
    given = len(tokenizer_for("smollm2").apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"])

    async def agent(policy):
        with pytest.raises(LimitError, match=r"agent\.max_tokens"):
            await two_turns(policy)
        assert policy.cut is StopReason.LENGTH

    _, engine, _ = converse("smollm2", [["a", "<|im_end|>"]], agent, Limits(8, given + 5))
    assert [request.sampling.max_new_tokens for request in engine.requests] == [5]


def model_for(name, folder):
    """Random, but quick to end an answer and to close a thought."""
    tokenizer = tokenizer_for(name)
    shape = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    model = tiny.load_oracle(tiny.make_model(folder, "llama", **shape))
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 3.0
        liked = tokenizer.convert_tokens_to_ids([ENDS[name], "</think>", "a", "b", "c"])
        model.lm_head.weight[liked, 0] = 1.0
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder), model, tokenizer


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "smollm2"])
def test_a_run_trains_exactly_the_ids_that_each_turn_sampled(train, tmp_path, monkeypatch, name):
    path, oracle, tokenizer = model_for(name, tmp_path / "model")
    turns, generate = [], TorchEngine.generate

    async def spy(self, request):
        completion = await generate(self, request)
        turns.append((request.token_ids, completion.token_ids))
        return completion

    monkeypatch.setattr(TorchEngine, "generate", spy)
    settings = {"env.id": f"{CODE}:Chatty", "reward.function": None, "rollout.save": True, "trainer.steps": 1}
    folder = train(**settings, **{"model.path": path, "rollout.max_new_tokens": 24})
    trajectories, trained = rollout_files.read(folder / "rollouts/step_1.parquet"), []
    for trajectory in trajectories:
        for segment in trajectory.segments:
            ids, mask = segment.token_ids.tolist(), [*segment.loss_mask, False]
            starts = [i for i in segment.sampled_positions if not mask[i - 1]]
            trained += [(ids[:start], ids[start : mask.index(False, start)]) for start in starts]
        logprobs, _ = tiny.oracle_scores(oracle, trajectory)
        assert (logprobs - torch.tensor(trajectory.sampled_logprobs)).abs().max() < 1e-4
    assert sorted(trained) == sorted(turns) and len(turns) > 2 * len(trajectories)
    assert any(tokenizer.encode(tokenizer.decode(answer)) != answer for _, answer in turns)
    assert any(len(trajectory.segments) > 1 for trajectory in trajectories) == (name == "qwen3")
    [metrics] = tiny.read_metrics(folder)
    assert metrics["logprob_gap"] < 1e-5 and metrics["grad_norm"] > 0


def test_the_prompt_limit_counts_the_tools_schemas_and_reports_what_it_drops(train, tmp_path, capsys):
    path, _, tokenizer = model_for("qwen2_5", tmp_path / "model")
    (tmp_path / "env.py").write_text(
        "from rlgym import TextEnv\n"
        f"def long(a: int) -> int:\n    '''{'x' * 100}'''\n"
        "class Env(TextEnv):\n"
        "    def tools(self, task): return [long] * task.row['tools']\n"
        "    def score(self, response, task): return len(response)\n"
    )
    template = "{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}{{ messages[0].content }}"
    rows = [{"prompt": "q" * 20, "tools": count} for count in (1, 0, 1)]
    assert len(tokenizer.encode(rows[0]["prompt"])) == 20
    settings = {"model.path": path, "chat.template": template, "data.max_prompt_tokens": 64, "rollout.save": True}
    settings |= {"env.id": "env.py:Env", "reward.function": None, "trainer.steps": 1}
    folder = train(**settings, **{"data.train": tiny.write_jsonl(tmp_path / "some.jsonl", rows)})
    assert "left out 2 of 3 rows over data.max_prompt_tokens=64" in capsys.readouterr().err
    assert {trajectory.row for trajectory in rollout_files.read(folder / "rollouts/step_1.parquet")} == {1}
    (tmp_path / "all.jsonl").write_text(json.dumps(rows[0]))
    with pytest.raises(InputError, match="every prompt is over"):
        train("none", **settings, **{"data.train": "all.jsonl"})
