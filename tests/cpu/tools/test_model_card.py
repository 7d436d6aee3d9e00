"""The model card, as huggingface_hub and a Markdown parser read it, and with its code run."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from own_loop import ADVANTAGES, PROMPTS, flat

import rltrain
from rltrain.cli import main
from rltrain.config.load import load_config
from rltrain.runs.model_card import write_card
from rltrain.runs.model_card.public import public_text
from rltrain.runs.model_card.shown import stage_of

KEY = "sk-h3Kp8Yv6Qs1Ue5Jd9Wf2"
REVISION = "12" * 20
IDS = torch.tensor([[0, 2, 7, 17, 9, 1, 3, 8]])


def card_of(folder):
    return ModelCard.load(Path(folder, "README.md"))


def tokens_of(folder):
    blocks = MarkdownIt("commonmark").enable("table").parse(card_of(folder).text)
    return [token for block in blocks for token in [block, *(block.children or ())]]


def fenced(folder, language):
    return [token.content for token in tokens_of(folder) if token.type == "fence" and token.info == language]


def run_its_code(folder, monkeypatch, **replacements):
    [code], names = fenced(folder, "python"), {}
    for name, path in replacements.items():
        code = code.replace(f"\n{name} = ", f"\n{name} = {str(path)!r} or ")
    with monkeypatch.context() as patch:
        patch.chdir(folder)
        exec(code, names)
    return names


def stages_of(folder):
    stages = json.loads(Path(folder, "training_stages.json").read_text())["stages"]
    return [(stage["kind"], stage["forked_at"], stage["step"]) for stage in stages]


def export(source, *arguments, to):
    assert main(["export", str(source), "--to", to, *arguments]) == 0
    return Path(to)


def published(folder):
    return "".join(Path(folder, name).read_text("utf-8") for name in ("README.md", "training_stages.json"))


def test_a_card_has_the_runs_figures_and_its_chain_outlives_the_earlier_runs(
    train, base, models, tmp_path, monkeypatch
):
    held = [{"name": "held", "path": base["data.train"], "limit": 4}]
    first = train("first", **{"eval": {"datasets": held, "every": 1}, "run.save_every": 1})
    rows, card = tiny.read_metrics(first), card_of(first / "model")
    assert card.data.to_dict() == {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["rltrain", "grpo"],
    }
    assert "`user_code.py:digits`" in card.text and "`train.jsonl`" in card.text
    assert f"`torch {torch.__version__.partition('+')[0]}" in card.text
    [settings] = map(yaml.safe_load, fenced(first / "model", "yaml"))
    assert (settings["optim.lr"], settings["rollout.group_size"]) == (1e-3, 4)
    for folder, step in [(first / "model", 3), (export(first / "checkpoints/step_2", to="early"), 2)]:
        [line] = [line for line in card_of(folder).text.splitlines() if line.startswith("| `eval/held/reward`")]
        cells = [cell.split() for cell in line.split("|")[2:4]]
        scores = [rows[at]["eval/held/reward"] for at in (0, step)]
        assert [float(cell[0]) for cell in cells] == pytest.approx(scores, rel=1e-3)
        assert [cell[-1] for cell in cells] == ["training", str(step)]

    fork = train("fork", **{"run.resume": first / "checkpoints/step_2", "optim.lr": 2e-3})
    assert stages_of(fork / "model") == [("language", 0, 2), ("language", 2, 3)]
    copied = shutil.copytree(fork / "model", tmp_path / "copied")
    shutil.rmtree(first), shutil.rmtree(fork)
    chat = {"system_prompt": "abc", "template_args": {"enable_thinking": False}}
    second = train("second", chat=chat, **{"model.path": copied, "model.lora.rank": 2, "algorithm.advantage": "rloo"})
    card = card_of(second / "model")
    assert (card.data.library_name, card.data.tags) == ("peft", ["rltrain", "grpo", "rloo", "lora"])
    assert "More Information Needed" not in card.text and "### Stage 3: RLOO" in card.text

    merged = export(second / "model", "--merge", to="merged")
    assert stages_of(merged) == stages_of(second / "model") and card_of(merged).data.library_name == "transformers"
    adapter, whole = run_its_code(second / "model", monkeypatch, base=copied), run_its_code(merged, monkeypatch)
    torch.testing.assert_close(adapter["model"](IDS).logits, whole["model"](IDS).logits, atol=1e-5, rtol=0)
    assert not torch.allclose(whole["model"](IDS).logits, tiny.load_oracle(copied)(IDS).logits, atol=1e-3)
    prompt = whole["tokenizer"].decode(whole["inputs"]["input_ids"][0])
    assert prompt.startswith("<s><system>...<end>") and prompt.endswith("<assistant>.")
    for folder in (second / "model", merged):
        assert not any(str(path) in published(folder) for path in (tmp_path.parent, tiny.SUPPORT))


def test_the_code_for_a_supervised_adapter_over_nf4_loads_the_model_that_was_trained(models, tmp_path, monkeypatch):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "ab", "completion": "12"}] * 2)
    model = {"path": models(hidden_size=64, head_dim=16), "quantization": "nf4", "lora.rank": 2}
    run = rltrain.train({"kind": "sft", "model": model, "data": {"train": data, "test": data}, "trainer.steps": 2})
    card, last = card_of(run / "model"), tiny.read_metrics(run)[-1]
    assert card.data.tags == ["rltrain", "sft", "lora", "qlora"] and "Reward" not in card.text
    assert f"| {last['eval/test/loss']:.4g} at step 2 |" in card.text and "rollout." not in card.text
    adapter = run_its_code(run / "model", monkeypatch, base=model["path"])["model"]
    merged = run_its_code(export(run, "--merge", to="merged"), monkeypatch)["model"]
    torch.testing.assert_close(adapter(IDS).logits, merged(IDS).logits, atol=1e-4, rtol=0)


def test_a_sessions_card_claims_no_algorithm_and_replaces_only_its_own(train, models, tmp_path, capsys):
    run = train(**{"trainer.steps": 1})
    with rltrain.Session({"model.path": models(), "rollout.max_new_tokens": 2}) as session:
        assert stages_of(session.export("out")) == [("session", 0, 0)]
        session.load(run / "checkpoints/step_1")
        for _ in range(2):
            session.forward_backward(flat(session.sample(PROMPTS, n=4)), ADVANTAGES, loss="cispo")
            session.optim_step()
            session.load(session.save("saved"))
        card = card_of(session.export("out"))
        assert stages_of("out") == stages_of(export("saved", to="again")) == [("language", 0, 1), ("session", 1, 3)]
        own = card.text.partition("### Stage 2")[2]
        assert "custom loop" in own and "algorithm" not in own and "**Steps:** 3." in own

        Path("out/README.md").write_text(edited := f"{card}\nLicence: mine")
        for _ in range(2):
            assert (session.export("out") / "README.md").read_text() == edited
    assert "README.md is yours" in capsys.readouterr().err


def test_a_run_that_goes_on_keeps_a_card_that_was_edited(train, capsys):
    train(**{"trainer.steps": 1})
    run = train(**{"trainer.steps": 2})
    assert not list(run.glob("*.md"))
    (run / "model/README.md").write_text(edited := f"{card_of(run / 'model')}\nLicence: mine")
    train(**{"trainer.steps": 3})
    assert (run / "model_card_1.md").read_text() == edited and "model_card_1.md" in capsys.readouterr().err
    assert "**Steps:** 3" in card_of(run / "model").text


def test_a_set_is_shown_with_the_sampling_that_it_inherits(train, base):
    sets = [{"name": name, "path": base["data.train"], "limit": 1} for name in ("sampled", "greedy")]
    sets[1]["temperature"] = 0
    run = train(**{"eval": {"datasets": sets, "temperature": 1, "top_p": 0.7}, "trainer.steps": 1})
    lines = [line for line in card_of(run / "model").text.splitlines() if "Evaluation set" in line]
    assert ["top_p=0.7" in line for line in lines] == [True, False]


def test_a_damaged_record_in_the_base_costs_the_chain_and_not_the_model(train, models, tmp_path, capsys):
    base = shutil.copytree(models(), tmp_path / "base")
    (base / "training_stages.json").write_text('{"stages": [{"kind": "sft", "settings": 3}]}')
    assert stages_of(train(**{"model.path": base, "trainer.steps": 1}) / "model") == [("language", 0, 1)]
    assert "The model card leaves out" in capsys.readouterr().err


def test_a_control_policy_has_a_card_whose_code_loads_it(monkeypatch):
    settings = {"env": {"id": "gymnasium:CartPole-v1", "num_envs": 2}, "rollout.steps_per_env": 8, "model.hidden": [4]}
    run = rltrain.train(settings | {"trainer.total_env_steps": 32, "eval.episodes": 1, "algorithm.minibatch_size": 8})
    card = card_of(run / "model")
    assert (card.data.pipeline_tag, card.data.tags) == ("reinforcement-learning", ["rltrain", "ppo"])
    assert f"| {tiny.read_metrics(run)[-1]['eval/return']:.4g} at step 2 |" in card.text and "with 32 of" in card.text
    assert run_its_code(run / "model", monkeypatch)["policy"](torch.zeros(3, 4)).shape == (3,)


def card_for(folder, *stages, adapter=False):
    """From settings alone."""
    folder.mkdir()
    if adapter:
        (folder / "adapter_config.json").write_text("{}")
    configs = [load_config({"data.train": "rows.jsonl"} | settings) for settings in stages]
    made = [stage_of(config.kind, config.model_dump(mode="json"), {"org/base": REVISION}) for config in configs]
    write_card(folder, made, "AutoModelForCausalLM")
    return card_of(folder)


def test_the_metadata_names_only_what_is_on_the_hub_and_an_adapter_only_its_own_base(tmp_path):
    first = {"model.path": "org/base", "data.train": ["org/problems", "data/mine.jsonl"], "model.lora.rank": 2}
    second = {"model.path": str(tmp_path), "model.lora.rank": 2, "data.train": "org/harder"}
    one, two = card_for(tmp_path / "1", first, adapter=True), card_for(tmp_path / "2", first, second, adapter=True)
    assert (one.data.base_model, one.data.base_model_relation) == ("org/base", "adapter")
    assert f"revision='{REVISION}'" in fenced(tmp_path / "1", "python")[0]
    assert (two.data.base_model, two.data.datasets) == (None, ["org/problems", "org/harder"])
    merged = card_for(tmp_path / "3", first, second).data
    assert (merged.base_model, merged.base_model_relation) == ("org/base", "finetune")


def test_a_preference_stage_names_its_loss_and_no_setting_of_rl(tmp_path):
    stage = {"kind": "dpo", "model.path": "org/base", "algorithm": {"loss": "ipo", "sft_coef": 0.5}}
    card = card_for(tmp_path / "card", stage)
    [shown] = map(yaml.safe_load, fenced(tmp_path / "card", "yaml"))
    assert card.data.tags == ["rltrain", "dpo", "ipo"] and "IPO loss, plus an SFT term" in card.text
    own = {key: value for key, value in shown.items() if key.startswith(("algorithm", "rollout"))}
    assert own == {"algorithm.loss": "ipo", "algorithm.beta": 0.1, "algorithm.sft_coef": 0.5}


def test_nothing_private_is_published_and_a_users_text_stays_text(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/jo smith")
    monkeypatch.setenv("LOGNAME", "jsmith")
    markup = "```\n---\n# Title <script>x</script> ![a](http://x/y.png) | é\u202e"
    judge = {"base_url": "http://judge.internal/v1", "model": "/home/jo smith/judge", "prompt": "rubric {response}"}
    settings = {
        "model.path": "/home/jo smith",
        "chat.system_prompt": "The password is swordfish.",
        "chat.template_args": {
            markup: "C:\\Users\\jsmith\\b.txt",
            "model": "a/b c",
            "note": f"{markup} Read /home/jo smith/notes/a.txt with {KEY}.",
        },
        "data.train": [
            "/scratch/jsmith/jsmith_rows.jsonl",
            "/scratch/a`b|<i>.jsonl",
            "../jsmith/*.csv",
            "/Users/ada/ada.csv",
        ],
        "reward.terms": [
            {"function": "/scratch/jsmith/r.py:f", "args": {"a": "swordfish"}},
            {"name": "j", "judge": judge},
        ],
        "env": {"id": "sql", "args": {"database": "/scratch/db", "word": "swordfish", "max_rows": 7}},
        "log.wandb": "private-project",
    }
    card = card_for(folder := tmp_path / "card", settings)
    private = ["smith", "ada.", "/home", "/scratch", "Users", "internal", "rubric", "swordfish", "private-project", KEY]
    assert [word for word in private if word in published(folder)] == [] and "\u202e" not in card.content
    assert all(text in card.text for text in ("USER_rows.jsonl", "r.py:f", "env.args.max_rows: 7"))
    tokens = tokens_of(folder)
    assert not {token.type for token in tokens} & {"html_block", "html_inline", "image", "link_open", "hr"}
    assert sum(token.type == "heading_open" for token in tokens) == 3
    [shown] = map(yaml.safe_load, fenced(folder, "yaml"))
    assert shown["chat.template_args"].pop("note") == f"{markup} Read a.txt with REDACTED."
    assert shown["chat.template_args"] == {markup: "b.txt", "model": "a/b c"}
    compile(fenced(folder, "python")[0], "card", "exec")


@pytest.mark.parametrize(
    "text",
    [
        "/no_think Answer in <think></think><answer></answer>, and/or as \\boxed{\\frac{1}{2}}.",
        "The square root of 1/2/3 is at https://example.com/a/b. Key: the answer. Token=<end>",
    ],
)
def test_a_prompt_that_only_resembles_a_path_or_a_secret_is_shown_as_it_is(text):
    assert public_text(text) == text
