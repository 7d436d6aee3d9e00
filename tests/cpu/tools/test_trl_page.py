"""docs/trl.md, checked against the installed TRL."""

import dataclasses
import re
from ast import literal_eval
from pathlib import Path

import pytest
import tiny
import trl
from peft import PeftConfig

PAGE = (Path(__file__).parents[3] / "docs/trl.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("heading", "kind", "fields", "defaults"),
    [
        ("GRPOConfig's fields", "GRPOConfig", 40, 10),
        ("SFTTrainer", "SFTConfig", 10, 5),
        ("DPOTrainer", "DPOConfig", 7, 3),
    ],
)
def test_the_table_has_trls_own_fields_and_defaults(tmp_path, heading, kind, fields, defaults):
    assert f"TRL {trl.__version__}." in PAGE
    table = PAGE.partition(f"## {heading}")[2].partition("\n## ")[0]
    _, *rows = re.findall(r"^\| (`.*?) \|(.*?)\|", table, re.M)
    named = [name for names, _ in rows for name in re.findall(r"`(\w+)`", names)]
    assert len(named) > fields and set(named) <= {field.name for field in dataclasses.fields(getattr(trl, kind))}
    stated = {name.strip("`"): literal_eval(default.strip("` ")) for name, default in rows if default.strip()}
    config = getattr(trl, kind)(tmp_path, use_cpu=True)
    assert len(stated) > defaults and stated == {name: getattr(config, name) for name in stated}


def test_the_scripts_train_the_adapter_that_trls_describes_and_the_callback_ends_a_run(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = PAGE.replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', repr(models()))
    page = page.replace('"trainer.steps": 30', '"trainer.steps": 2').replace("> 0.9", ">= 0")
    shared, with_trl, with_rltrain, with_callback = re.findall(r"```python\n(.*?)```", page, re.S)
    script = {"__name__": "__main__"}
    exec(shared + with_rltrain + with_callback, script)
    # Importing GRPOTrainer would load vLLM, so only its configs are built.
    configs = with_trl.partition("trainer = ")[0].replace(", GRPOTrainer", "")
    exec(configs.replace("GRPOConfig(", "GRPOConfig(use_cpu=True,"), script)

    rows = tiny.read_metrics(script["folder"])
    assert [row["samples"] for row in rows] == [script["args"].generation_batch_size] * 2
    for row in rows:
        assert row["reward/errors"] == 0 and row["grad_norm"] > 0
        assert row["reward/mean"] == pytest.approx(row["reward/correct"] - row["tokens/response"] / 100)
    adapter = PeftConfig.from_pretrained(script["folder"] / "model")
    assert (adapter.r, adapter.lora_alpha) == (script["lora"].r, script["lora"].lora_alpha)
    assert [row["step"] for row in tiny.read_metrics(tmp_path / "runs/early")] == [1]
