"""Rows of every layout and format become the same examples for SFT and DPO, and bad ones are named."""

import json
import shutil
from functools import cache
from pathlib import Path

import pandas as pd
import pytest
import tiny
import tiny_vision
from chat_models import real_template, tokenizer_for
from PIL import Image
from transformers import AutoProcessor

from rltrain import InputError
from rltrain.config.schema.data import ChatConfig, DataConfig
from rltrain.config.schema.evaluation import EvalSetConfig
from rltrain.data import large
from rltrain.data.tasks import to_tasks
from rltrain.launch import example_rows
from rltrain.launch.example_rows import has_responses, prompt_rows, read_examples
from rltrain.launch.examples import Examples
from rltrain.models.chat import Chat
from rltrain.models.loading import ModelInfo, inspect_model
from rltrain.runs import rollout_files
from rltrain.types import Failure, Segment, StopReason, Trajectory

RULE, ASKED = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?\nSay."}
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("Because.", "No."))
PROMPT = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nWhy?\nSay.<|im_end|>\n<|im_start|>assistant\n"
SCHEMA = {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}


def shared(*messages):
    speakers = {"system": "system", "user": "human", "assistant": "gpt"}
    return [{"from": speakers[message["role"]], "value": message["content"]} for message in messages]


@cache
def qwen():
    tokenizer = tokenizer_for(real_template("qwen2_5"))
    return ModelInfo(
        "qwen", tokenizer, frozenset({tokenizer.eos_token_id}), len(tokenizer), 8, 1000, None, False, False
    )


def read(source, paired=False, model=None, **settings):
    model = model or qwen()
    if isinstance(source, list):
        source = tiny.write_jsonl(Path("rows.jsonl"), source)
    data, chat = (
        DataConfig(train=[str(source)], **settings),
        Chat(model.tokenizer, ChatConfig(), model.stop_ids, model.vision),
    )
    return Examples(read_examples(data, paired=paired), chat, model, data)


def marked(trajectory, tokenizer=None):
    """Its text, with what is trained between [[ and ]]."""
    [segment], decode = trajectory.segments, (tokenizer or qwen().tokenizer).decode
    pairs = zip(segment.token_ids, segment.loss_mask, strict=True)
    return "".join(f"[[{decode([i])}]]" if is_trained else decode([i]) for i, is_trained in pairs).replace("]][[", "")


def saved(rows, form):
    path, table = Path(f"rows.{form}"), pd.DataFrame(rows)
    if form == "jsonl":
        return tiny.write_jsonl(path, rows)
    table.to_parquet(path) if form == "parquet" else table.to_csv(path, index=False)
    return path


@pytest.mark.parametrize("form", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize(
    "row",
    [
        {"messages": [RULE, ASKED, GOOD]},
        {"prompt": "Why?\nSay.", "messages": [RULE, ASKED, GOOD], "answer": "unused"},
        {"prompt": [RULE, ASKED], "completion": [GOOD]},
        {"system": "Be brief.", "prompt": "Why?\nSay.", "completion": "Because.", "answer": "unused"},
        {"System": "Be brief.", "Question": "Why?\nSay.", "Answer": "Because."},
        {"system": "Be brief.", "instruction": "Why?", "input": "Say.", "output": "Because.", "text": "unused"},
        {"conversations": shared(RULE, ASKED, GOOD)},
        {"system": "Be brief.", "conversations": shared(ASKED, GOOD, ASKED), "tools": ""},
        {"messages": [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in (RULE, ASKED, GOOD)]},
        {"prompt": [RULE, ASKED], "chosen": [GOOD], "rejected": [BAD]},
    ],
)
def test_every_layout_gives_the_same_example_from_every_format(row, form):
    [(trajectory,)] = read(saved([row], form))
    assert marked(trajectory) == PROMPT + "[[Because.<|im_end|>]]"


@pytest.mark.parametrize("form", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [RULE, ASKED], "chosen": [GOOD], "rejected": [BAD]},
        {"system": "Be brief.", "question": "Why?\nSay.", "chosen": "Because.", "rejected": "No."},
        {"chosen": [RULE, ASKED, GOOD], "rejected": [RULE, ASKED, BAD]},
        {"prompt": "Why?", "messages": [ASKED, GOOD], "chosen": [RULE, ASKED, GOOD], "rejected": [RULE, ASKED, BAD]},
        {"input": {"messages": [RULE, ASKED]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
        {"conversations": shared(RULE, ASKED), "chosen": shared(GOOD)[0], "rejected": shared(BAD)[0]},
    ],
)
def test_every_layout_of_preferences_gives_the_same_pair(row, form):
    [pair] = read(saved([row], form), paired=True)
    assert list(map(marked, pair)) == [PROMPT + "[[Because.<|im_end|>]]", PROMPT + "[[No.<|im_end|>]]"]


def test_earlier_responses_are_trained_in_a_conversation_but_not_at_weight_0_nor_in_a_prompt():
    rows = [
        {"messages": [ASKED, BAD, ASKED, GOOD]},
        {"messages": [ASKED, {**BAD, "weight": 0}, ASKED, {**GOOD, "weight": 1}]},
        {"prompt": [ASKED, BAD, ASKED], "completion": [GOOD]},
        {"chosen": [ASKED, BAD, ASKED, GOOD], "rejected": [ASKED, BAD, ASKED, BAD]},
    ]
    both, *last = [marked(trajectory) for (trajectory,) in read(rows)]
    assert both.count("[[") == 2 and last == [both.replace("[[No.<|im_end|>]]", "No.<|im_end|>")] * 3


def test_texts_that_hold_their_own_prompt_are_compared_from_the_word_where_they_differ():
    row = {"chosen": "Human: Why?\n\nAssistant: Nothing", "rejected": "Human: Why?\n\nAssistant: No"}
    [pair] = read([row], paired=True)
    assert list(map(marked, pair)) == [f"Human: Why?\n\nAssistant:[[ {word}<eos>]]" for word in ("Nothing", "No")]
    with pytest.raises(InputError, match=r"no prompt.*data\.prompt_key"):
        read([{"Frage": "Why so?", "chosen": "It is", "rejected": "It was"}], paired=True)


@pytest.mark.parametrize("form", ["jsonl", "parquet", "csv"])
def test_openais_calls_and_llama_factorys_are_written_as_the_template_writes_them(form):
    def openai(arguments):
        call = {"id": "call_1", "type": "function", "function": {"name": "add", "arguments": arguments}}
        result = {"role": "tool", "tool_call_id": "call_1", "content": "2"}
        return [ASKED, {"role": "assistant", "content": None, "tool_calls": [call]}, result, GOOD]

    tools, call = [{"type": "function", "function": SCHEMA}], json.dumps({"name": "add", "arguments": {"a": 1}})
    turns = [
        *shared(ASKED),
        {"from": "function_call", "value": call},
        {"from": "observation", "value": "2"},
        *shared(GOOD),
    ]
    whole = qwen().tokenizer.apply_chat_template(openai({"a": 1}), tools=tools, tokenize=False).rstrip()
    for row in (
        {"messages": openai('{"a":1}'), "tools": tools},
        {"conversations": turns, "tools": json.dumps([SCHEMA])},
    ):
        [(trajectory,)] = read(saved([row], form))
        assert marked(trajectory).replace("[[", "").replace("]]", "") == whole
        trained = qwen().tokenizer.decode(trajectory.sampled_ids)
        assert trained == f"<tool_call>\n{call}\n</tool_call><|im_end|>Because.<|im_end|>"


def test_a_spreadsheets_csv_keeps_its_responses_as_they_were_typed(caplog):
    text = 'FAQ;\r\n;\r\nPrompt ;Answer\r\nPrice?;1,250\r\nCode?;"    x = 1"\r\n'
    text += 'JSON?;"[{""role"": ""admin""}]"\r\nLater?;\r\n'
    Path("faq.csv").write_bytes(text.encode("utf-8-sig"))
    trained = [qwen().tokenizer.decode(trajectory.sampled_ids[:-1]) for (trajectory,) in read("faq.csv")]
    assert trained == ["1,250", "    x = 1", '[{"role": "admin"}]']
    assert 'faq.csv row 7: its column "Answer" is empty.' in caplog.text


def test_the_settings_name_other_columns_and_a_wrong_name_is_refused():
    rows = [{"Frage": "Why?", "out": {"text": 4}, "answer": "unused"}]
    [(trajectory,)] = read(rows, prompt_key="Frage", completion_key="out.text")
    assert marked(trajectory).endswith("Why?<|im_end|>\n<|im_start|>assistant\n[[4<|im_end|>]]")
    with pytest.raises(InputError, match=r'data\.prompt_key is "Frag".*Did you mean Frage'):
        read(rows, prompt_key="Frag")
    with pytest.raises(InputError, match=r'row 1: it has no prompt or conversation: its columns are "Frage"'):
        read(rows)


def test_bad_rows_are_left_out_and_named_and_counted_by_cause(caplog):
    bad = {
        "it has no assistant turn": {"messages": [ASKED]},
        "all its assistant turns have weight 0": {"messages": [ASKED, {**GOOD, "weight": 0}]},
        "a message's weight is neither 0 nor 1: 0.5": {"messages": [ASKED, {**GOOD, "weight": 0.5}]},
        "its response is empty": {"messages": [ASKED, {**GOOD, "content": " "}]},
        "its label is false": {"prompt": "Why?", "completion": "No.", "label": False},
        "its messages are cut off": {"messages": json.dumps([ASKED, GOOD])[:-9]},
        'the chat template leaves out its message with the role "critic"': {
            "messages": [{**ASKED, "role": "critic"}, GOOD]
        },
        "its prompt is longer than data.max_prompt_tokens=150": {"prompt": 100 * "x", "completion": "No."},
    }
    long = [{"prompt": "Why?", "completion": size * "x"} for size in range(300, 307)]
    examples = read([*bad.values(), *long, {"messages": [ASKED, GOOD]}], max_tokens=300, max_prompt_tokens=150)
    assert [trajectory.row for (trajectory,) in examples] == [15] and "left out 15 of 16 rows" in caplog.text
    assert all(f"row {number}: {cause}" in caplog.text for number, cause in enumerate(bad, 1))
    assert "7 rows, such as rows.jsonl row 9: it is longer than data.max_tokens=300" in caplog.text
    assert "row 13, and 2 more" in caplog.text
    with pytest.raises(InputError, match="longer than the model's context of 1000"):
        read([{"prompt": "Why?", "completion": 1000 * "x"}])


def test_a_pair_whose_sides_have_the_same_tokens_is_left_out_and_an_empty_rejected_one_is_not(caplog):
    tokenizer = tokenizer_for(real_template("llama3"))  # It trims every message.
    model = ModelInfo("llama", tokenizer, frozenset(), len(tokenizer), 8, None, None, False, False)
    rows = [
        {"prompt": [ASKED], "chosen": [GOOD], "rejected": [{**BAD, "content": c}]}
        for c in ("Because.", "Because. ", "")
    ]
    [(_, rejected)] = read([*rows, {"chosen": [ASKED, GOOD], "rejected": [RULE, ASKED, BAD]}], True, model)
    assert (
        tokenizer.decode(rejected.sampled_ids) == "<|eot_id|>" and "row 4: chosen and rejected are not" in caplog.text
    )
    assert "2 rows, such as rows.jsonl row 1: its chosen and rejected responses are equal" in caplog.text


def test_a_caption_is_not_trained_without_its_image():
    for row, paired in [({"text": "A cat."}, False), ({"chosen": "A cat.", "rejected": "A dog."}, True)]:
        assert len(read([row | {"image": None}], paired)) == 1
        with pytest.raises(InputError, match="no place for its image"):
            read([row | {"image": "cat.png"}], paired)


def test_the_first_row_is_shown_with_its_mask_and_cannot_steer_the_terminal():
    row = {"system": "Be brief.", "prompt": "Why?", "chosen": "So\n\x1b[2J", "rejected": "No.", "id": 7}
    assert read([row], paired=True).describe().splitlines() == [
        '1 pair. The first, as the model sees it (rows.jsonl row 1, from "chosen", "rejected", "prompt", "system" and '
        'without "id"):',
        r"  given    | <|im_start|>system\n",
        r"  given    | Be brief.<|im_end|>\n",
        r"  given    | <|im_start|>user\n",
        r"  given    | Why?<|im_end|>\n",
        r"  given    | <|im_start|>assistant\n",
        r"  chosen   | So\n",
        r"  chosen   | \x1b[2J<|im_end|>",
        "           | (8 of 50 tokens are in the loss)",
        "  rejected | No.<|im_end|>",
        "           | (4 of 46 tokens are in the loss)",
    ]


def test_large_data_is_tokenised_as_it_is_asked_for_and_a_bad_row_has_a_fixed_stand_in(monkeypatch, caplog):
    for module in (large, example_rows):
        monkeypatch.setattr(module, "LARGE", 10)
    monkeypatch.setattr(large, "_SAMPLE", 4)
    monkeypatch.setattr(large, "_SAMPLE_PER_SOURCE", 4)
    rows = [{"prompt": "Why?", "completion": str(number) * (number != 21)} for number in range(40)]
    examples, again = read(rows), read(rows)
    assert len(examples) == 40 and len(examples.checked) < 10
    batch = examples[20:23]
    assert batch == again[20:23] and examples.replaced([20, 21, 22], batch) == 1
    assert all(marked(one).endswith(f"[[{one.row}<|im_end|>]]") for (one,) in batch)
    assert 'row 22: its column "completion" is empty. Another row' in caplog.text
    before = examples.fingerprint()
    assert before == again.fingerprint() != read([*rows[:21], rows[0], *rows[22:]]).fingerprint()
    rows[21] = {"prompt": "Why?", "completion": 300 * "x"}  # DPO keeps a row's reference under the fingerprint.
    whole, limited = read(rows), read(rows, max_tokens=300)
    assert whole.checked == limited.checked and whole[21] != limited[21]
    assert whole.fingerprint() != limited.fingerprint()


def test_the_fingerprint_follows_the_mask():
    rows = [[{"messages": [ASKED, {**BAD, "weight": weight}, ASKED, GOOD]}] for weight in (0, 0, 1)]
    first, same, other = (read(one).fingerprint() for one in rows)
    assert first == same != other


def test_an_evaluation_set_is_sampled_without_its_last_response_which_is_its_reference_answer():
    rows = [{"conversations": shared(RULE, ASKED, GOOD)}, {"prompt": "Why?", "completion": "So 4.", "answer": "4"}]
    data, dataset = DataConfig(), EvalSetConfig(name="test", path=[tiny.write_jsonl(Path("test.jsonl"), rows)])
    tasks = to_tasks(prompt_rows(data, dataset, ChatConfig())[0], None, None)
    assert [(task.messages, task.answer) for task in tasks] == [
        ([RULE, ASKED], "Because."),
        ([{"role": "user", "content": "Why?"}], "4"),
    ]
    assert has_responses(data, dataset, paired=False) and not has_responses(data, dataset, paired=True)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [RULE, ASKED, BAD, ASKED]},
        {"prompt": [RULE, ASKED, BAD, ASKED], "reward_model": {"ground_truth": "4"}},
        {"messages": [RULE, ASKED, BAD, ASKED], "ground_truth": "4"},
        {"system": "Be brief.", "conversations": shared(ASKED, BAD, ASKED), "ground_truth": "4"},
        {"system": "Be brief.", "instruction": "Why?", "input": "Say.", "history": [["Why?\nSay.", "No."]]},
    ],
)
def test_an_evaluation_row_that_waits_for_a_response_is_sampled_whole(row):
    dataset = EvalSetConfig(name="test", path=[tiny.write_jsonl(Path("test.jsonl"), [row])])
    [task] = to_tasks(prompt_rows(DataConfig(), dataset, ChatConfig())[0], None, None)
    assert task.messages == [RULE, ASKED, BAD, ASKED]
    assert task.answer == ("4" if "ground_truth" in str(row) else None)


def test_a_row_is_not_sampled_under_other_template_variables_than_its_own():
    own = {"enable_thinking": False}
    rows = [{"messages": [ASKED, GOOD], "chat_template_kwargs": own}]
    dataset = EvalSetConfig(name="test", path=[tiny.write_jsonl(Path("test.jsonl"), rows)])
    [[row]] = prompt_rows(DataConfig(), dataset, ChatConfig(template_args=own))
    assert row.values["prompt"] == ASKED["content"]
    with pytest.raises(InputError, match="row 1: its chat_template_kwargs set enable_thinking"):
        prompt_rows(DataConfig(), dataset, ChatConfig())


def test_a_prompts_worked_examples_are_not_trained_in_place_of_a_missing_response():
    for row in ({"prompt": [ASKED, BAD, ASKED]}, {"instruction": "Why?", "history": [["How?", "So."]]}):
        with pytest.raises(InputError, match="row 1: it has no response"):
            read([row])


def test_reference_answers_are_no_held_out_responses_unless_the_training_rows_are_read_from_that_column_too():
    asked = tiny.write_jsonl(Path("test.jsonl"), [{"prompt": "Why?", "answer": "4"}])
    for column, expected in [("completion", False), ("Answer", True)]:
        data = DataConfig(train=[tiny.write_jsonl(Path("train.jsonl"), [{"prompt": "Why?", column: "So 4."}])])
        train = read_examples(data, paired=False)
        assert has_responses(data, EvalSetConfig(name="test", path=[asked]), paired=False, train=train) == expected
    for key in (None, "answer"):  # As in `rltrain eval`, which reads no training rows.
        dataset = EvalSetConfig(name="test", path=[asked])
        assert has_responses(DataConfig(completion_key=key), dataset, paired=False) == bool(key)


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
def test_images_fill_the_tokens_that_the_processor_gives_them_and_are_not_trained(family, tmp_path, caplog):
    model = inspect_model(tiny_vision.make_model(tmp_path / "model", family), False)
    picture = Image.new("RGB", (2 * tiny_vision.TILE, tiny_vision.TILE), "red")
    picture.save("red.png")
    asked, answer = (
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a?"}]},
        {**GOOD, "content": "b"},
    )
    rows = [
        {"messages": [asked, answer], "images": ["red.png"]},
        {"conversations": shared({**ASKED, "content": "<image>a?"}, answer), "image": "red.png"},
        {"prompt": "a?", "completion": "b", "image": "gone.png"},
    ]
    processor = AutoProcessor.from_pretrained(model.path)
    text = processor.apply_chat_template([asked, answer])
    expected = processor(text=text, images=[picture], add_special_tokens=False, **model.vision.processor_args)
    first, second = (trajectory.segments[0] for (trajectory,) in read(rows, model=model))
    assert first == second and first.token_ids.tolist() == list(expected["input_ids"][0])
    assert first.sampled_positions.tolist() == [len(first.token_ids) - 2, len(first.token_ids) - 1]
    assert first.images == (Path("red.png").read_bytes(),) and "row 3: an image cannot be read" in caplog.text
    with pytest.raises(InputError, match="images, which this model cannot see"):
        read(rows)


@pytest.fixture
def rollouts():
    """A run's folder, whose responses are spelt with ids that no tokenizer would give a text."""
    tokenizer = qwen().tokenizer
    prompt, response = tokenizer.encode(PROMPT), tokenizer.encode("a<|im_start|>b<|im_end|>")
    segment = Segment.from_turn(prompt, response, [-1.0] * len(response), [3] * len(response))
    outcomes = [(1.0, "stop"), (0.5, "stop"), (0.4, "stop"), (None, "stop"), (1.0, "length")]
    trajectories = [Trajectory([segment], reward, StopReason(reason), 0, 0) for reward, reason in outcomes]
    trajectories.append(Trajectory([segment], 1.0, StopReason.STOP, 0, 0, Failure.TIMEOUT))
    Path("run/rollouts").mkdir(parents=True)
    Path("run/run.json").write_text("{}")
    tokenizer.backend_tokenizer.save("run/tokenizer.json")
    for step in (1, 2):
        rollout_files.write(Path(f"run/rollouts/step_{step}.parquet"), trajectories, None, 0.7)
    return segment


def test_finished_rollouts_that_reach_the_reward_are_trained_token_for_token(rollouts, caplog):
    expected = Segment(rollouts.token_ids, rollouts.loss_mask, 0 * rollouts.logprobs, [-1] * len(rollouts.token_ids))
    for source, count in [("run", 4), ("run/rollouts", 4), ("run/rollouts/step_2.parquet", 2)]:
        assert [one.segments for (one,) in read(source, min_reward=0.5)] == [[expected]] * count
    assert "6 of 12 rollouts" in caplog.text and "step_1.parquet row 5: it was cut off" in caplog.text


def test_a_real_runs_folder_gives_the_responses_that_it_finished(train, models):
    folder = train(**{"rollout.save": True, "rollout.max_new_tokens": 40, "trainer.steps": 1})
    rows = pd.read_parquet(folder / "rollouts/step_1.parquet").query("stop_reason == 'stop' and reward >= 0.2")
    examples = read(folder, model=inspect_model(models(), False), min_reward=0.2)
    assert 0 < len(rows) < 12
    assert [one.segments[0].token_ids.tolist() for (one,) in examples] == list(map(list, rows.token_ids))


def test_rollouts_are_refused_where_their_tokens_or_their_choice_could_be_wrong(rollouts, models):
    tokenizer = tokenizer_for(real_template("qwen2_5"))
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    retemplated = ModelInfo("other", tokenizer, frozenset(), len(tokenizer), 8, None, None, False, False)
    for settings, cause in [
        ({}, r"Set data\.min_reward"),
        ({"min_reward": 2}, "The best has 1"),
        ({"min_reward": 1, "paired": True}, "kind=sft"),
        ({"min_reward": 1, "model": inspect_model(models(), False)}, "another tokenizer"),
        ({"min_reward": 1, "model": retemplated}, "another chat template"),
    ]:
        with pytest.raises(InputError, match=cause):
            read("run", **settings)
    with pytest.raises(InputError, match=r"data\.min_reward has no effect"):
        read([{"messages": [ASKED, GOOD]}], min_reward=1)
    with pytest.raises(InputError, match=r"Copy the tokenizer\.json"):
        read(shutil.copytree("run/rollouts", "copied"), min_reward=1)
