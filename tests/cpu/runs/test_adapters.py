"""Adapters that a run starts from, serves or merges, against what PEFT makes of the same folder."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import tiny
import torch
from parity import save_rollouts
from transformers import AutoTokenizer, GenerationConfig

import rltrain
from rltrain import InputError
from rltrain.cli import main
from rltrain.runs import rollout_files

IDS = torch.tensor([[0, 2, 7, 17, 9, 1, 3, 8]])
OWN_TEMPLATE = "{% for m in messages %}#{{ m.content }}<turn>{% endfor %}{% if add_generation_prompt %}#{% endif %}"
TURN = len(tiny.TOKENS)
"""The id of a token that an adapter adds."""


def save_adapter(base, folder="adapter", vocabulary=None, **options):
    torch.manual_seed(0)
    model = tiny.load_oracle(base)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    options = {"r": 3, "target_modules": ["q_proj", "down_proj"], **options}
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options)).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 20
    adapted.save_pretrained(folder)
    return adapted


def load(folder):
    return peft.AutoPeftModelForCausalLM.from_pretrained(folder).eval()


def export(source, *arguments, to="out"):
    assert main(["export", str(source), "--to", to, *map(str, arguments)]) == 0
    return Path(to)


@torch.no_grad()
def logits(model):
    return model(IDS).logits


def assert_sampled_from(run, model):
    trajectories = rollout_files.read(run / "rollouts/step_1.parquet")
    for trajectory in trajectories:
        expected = tiny.oracle_scores(model, trajectory)[0].tolist()
        assert trajectory.sampled_logprobs == pytest.approx(expected, abs=1e-4)
    return trajectories


@pytest.fixture
def replay(tmp_path):
    settings = {"rollout.load": save_rollouts(tmp_path), "check.on_breach": "warn", "optim.lr": 0.01}
    return lambda name, **changes: rltrain.train({**settings, "run.dir": name, **changes})


def test_an_adapter_s_template_end_token_and_added_tokens_serve_training_evaluation_and_export(train, models):
    adapted, tokenizer = save_adapter(models(), vocabulary=TURN + 1), tiny.make_tokenizer(OWN_TEMPLATE)
    tokenizer.add_special_tokens({"eos_token": "<turn>"})
    tokenizer.save_pretrained("adapter")
    data = tiny.write_jsonl(Path("one.jsonl"), [{"prompt": "ab", "answer": "1"}])
    changes = {"rollout.save": True, "rollout.max_new_tokens": 12, "rollout.group_size": 16, "trainer.steps": 1}
    changes |= {"data.train": data, "rollout.prompts_per_step": 1, "algorithm.advantage": "gae"}
    run = train(**changes, **{"model.path": "adapter"})

    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "ab"}], add_generation_prompt=True)["input_ids"]
    trajectories = assert_sampled_from(run, adapted)
    assert all(t.segments[0].token_ids[: len(prompt)].tolist() == prompt for t in trajectories)
    assert any(t.sampled_ids[-1] == TURN for t in trajectories)
    assert not any(TURN in t.sampled_ids[:-1] for t in trajectories)

    scoring = [f"eval.datasets=[{{name: e, path: {data}, temperature: 0, max_new_tokens: 3}}]", "--to", "scores.json"]
    assert main(["eval", "adapter", f"reward.function={tiny.REWARDS}:digits", *scoring]) == 0
    greedy = adapted.generate(input_ids=torch.tensor([prompt]), max_new_tokens=3, eos_token_id=[tiny.END, TURN])
    [answer] = json.loads(Path("scores.json").read_text())["answers"]
    assert answer["response"] == tokenizer.decode(greedy[0, len(prompt) :]).removesuffix("<turn>").removesuffix("<end>")

    shutil.rmtree("adapter")
    checkpoint = shutil.copytree(run / "checkpoints/step_1", "moved")
    exported, merged = export(checkpoint), export(checkpoint, "--merge", to="merged")
    for folder in (run / "model", exported, merged):
        written = AutoTokenizer.from_pretrained(folder)
        assert (written.chat_template, written.eos_token_id) == (OWN_TEMPLATE, TURN)
        assert TURN in GenerationConfig.from_pretrained(folder).eos_token_id
    expected = logits(load(run / "model"))
    assert 0 < (expected - logits(adapted)).abs().max() < 0.1
    assert torch.equal(logits(load(exported)), expected)
    torch.testing.assert_close(logits(tiny.load_oracle(merged)), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("used", [True, False])
def test_a_template_that_was_saved_without_a_tokenizer_counts_too_unless_the_base_s_is_asked_for(replay, models, used):
    save_adapter(models())
    Path("adapter/chat_template.jinja").write_text(template := OWN_TEMPLATE.replace("<turn>", "<end>"))
    run = replay("run", **{"model.path": "adapter"}, **({} if used else {"model.lora.use_tokenizer": False}))
    for folder in (run / "model", export(run)):
        assert AutoTokenizer.from_pretrained(folder).chat_template == (template if used else tiny.TEMPLATE)


@pytest.mark.parametrize(
    ("family", "layers"), [("qwen2", ["lm_head"]), ("qwen2", ["embed_tokens", "q_proj"]), ("qwen3_moe", [])]
)
def test_a_run_s_own_adapter_is_merged_and_continued(replay, train, models, family, layers):
    """Qwen2's head is tied to its embedding."""
    run = replay("first", **{"model.path": models(family), "model.lora": {"rank": 2, "target_modules": layers}})
    adapted = load(run / "model")
    assert (logits(adapted) - logits(tiny.load_oracle(models(family)))).abs().max() > 0.01
    for to, source in [("of_run", run), ("of_adapter", shutil.copytree(run / "model", "adapter"))]:
        merged = tiny.load_oracle(export(source, "--merge", to=to))
        torch.testing.assert_close(logits(merged), logits(adapted), rtol=0, atol=1e-5)

    continued = train(**{"model.path": "adapter", "rollout.save": True, "trainer.steps": 1})
    assert_sampled_from(continued, adapted)
    before, after = tiny.read_weights(run), tiny.read_weights(continued)
    assert before.keys() == after.keys() and not any(torch.equal(before[name], after[name]) for name in before)
    assert torch.equal(logits(load(export(continued))), logits(load(continued / "model")))


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["embed_tokens", "lm_head", "v_proj"]},
        {"rank_pattern": {"q_proj": 5}, "alpha_pattern": {"down_proj": 20}, "use_rslora": True},
        {"target_modules": r".*1\.self_attn\.[qk]_proj", "lora_dropout": 0.5},
    ],
    ids=["embeddings", "ranks", "pattern"],
)
def test_plain_lora_that_peft_wrote_is_continued(train, models, options):
    adapted = save_adapter(models(), **options)
    run = train(**{"model.path": "adapter", "rollout.save": True, "trainer.steps": 1, "optim.lr": 0})
    assert_sampled_from(run, adapted)
    torch.testing.assert_close(logits(load(run / "model")), logits(adapted), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"bias": "all"},
        {"init_lora_weights": "pissa"},
        {"trainable_token_indices": [7, 9]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_another_variant_is_refused_for_training_with_a_merge_that_works(train, models, options):
    save_adapter(models("qwen2"), **options)
    with pytest.raises(InputError, match=rf"uses {next(iter(options))}.*`rltrain export \S*adapter --merge"):
        train(**{"model.path": "adapter"})
    merged = tiny.load_oracle(export("adapter", "--merge"))
    torch.testing.assert_close(logits(merged), logits(load("adapter")), rtol=0, atol=1e-4)


def test_an_adapter_with_an_unknown_option_or_a_missing_tensor_is_refused(train, models):
    save_adapter(models())
    file = Path("adapter/adapter_config.json")
    options = json.loads(file.read_text())
    for change, message in [({"use_next": True}, "use_next"), ({"target_modules": ["q_proj", "v_proj"]}, "not fit")]:
        file.write_text(json.dumps(options | change))
        with pytest.raises(InputError, match=message):
            train(**{"model.path": "adapter"})


def test_an_adapter_is_not_merged_into_another_base_nor_put_on_one_that_was_overwritten(replay, models, capsys):
    base, other = shutil.copytree(models(), Path("base").absolute()), models(initializer_range=0.2)
    run = replay("run", **{"model.path": str(base), "model.lora.rank": 2})
    shutil.copytree(run / "model", "ours")
    save_adapter(str(base), "theirs")
    tiny.load_oracle(base).bfloat16().save_pretrained("rounded", max_shard_size="20kB")
    tiny.make_tokenizer().save_pretrained("rounded")
    for adapter in ("ours", "theirs"):
        assert main(["export", adapter, "--merge", "--to", "out", f"model.path={other}"]) == 2
        assert "trained on other weights" in capsys.readouterr().err
        export(adapter, "--merge", "model.path=rounded", to=f"{adapter}_merged")
    assert replay("chosen", **{"model.path": other, "model.lora.init": "ours"}).is_dir()

    shutil.copytree(other, base, dirs_exist_ok=True)
    with pytest.raises(InputError, match="trained on other weights"):
        replay("again", **{"model.path": "ours"})


def test_an_adapter_teaches_as_its_merged_model_does(replay, models):
    save_adapter(models()).merge_and_unload().save_pretrained("merged")
    tiny.make_tokenizer().save_pretrained("merged")
    runs = [replay(f"by_{name}", **{"model.path": models(), "distill.teacher": name}) for name in ("adapter", "merged")]
    ours, expected = (tiny.read_metrics(run)[0] for run in runs)
    assert expected["grad_norm"] > 0.01
    assert ours["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-4)
