import re
import sys
from pathlib import Path

import pytest
import tiny
import yaml

import rltrain
from rltrain.backends.megatron.arguments import OF_BUFFERS, OF_MODEL
from rltrain.backends.megatron.families import families
from rltrain.config.control import ControlConfig
from rltrain.config.identity import MAY_CHANGE
from rltrain.config.load import fields, load_config
from rltrain.tools.settings import render, render_control

ROOT = Path(__file__).parents[3]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
TESTED_WITH_THEIR_FEATURE = {"agent", "control", "dapo", "pictures", "pipeline"}
CONFIGS = [path for path in sorted(ROOT.glob("examples/*/*.yaml")) if path.parent.name not in TESTED_WITH_THEIR_FEATURE]
CONFIGS.append(ROOT / "rltrain/config/quickstart.yaml")
ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="the sandbox needs Linux")


def test_the_settings_page_is_generated_from_the_schema():
    assert (ROOT / "docs/settings.md").read_text(encoding="utf-8") == render() + "\n"
    assert (ROOT / "docs/control-settings.md").read_text(encoding="utf-8") == render_control() + "\n"
    assert all(field.description for _, field in [*fields(), *fields(ControlConfig)])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_a_page_names_only_files_and_settings_that_exist(page):
    text, keys = page.read_text(encoding="utf-8"), [key for key, _ in [*fields(), *fields(ControlConfig)]]
    assert [link for link in re.findall(r"\]\(([^)#:]+)[)#]", text) if not (page.parent / link).exists()] == []
    sections = "|".join({key.partition(".")[0] for key in keys if "." in key})
    named = re.findall(rf"`((?:{sections})\.[a-z_.]+)[`=]", text)
    unknown = [name for name in named if not any(f"{name}.".startswith(f"{k}.") or k.startswith(name) for k in keys)]
    assert [name for name in unknown if not name.endswith((".py", ".json"))] == []


def test_every_link_to_a_heading_finds_it():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = [(page, *link) for page in PAGES for link in re.findall(r"\]\(([^)#:]*)#([^)]+)", page.read_text("utf-8"))]
    lost = [(page.name, to, at) for page, to, at in links if at not in anchors(page.parent / (to or page.name))]
    assert len(links) > 100 and lost == []


def test_the_index_links_every_page():
    index, docs = (ROOT / "docs/README.md").read_text(encoding="utf-8"), ROOT / "docs"
    pages = [page.relative_to(docs).as_posix() for page in docs.rglob("*.md")]
    assert [page for page in pages if f"]({page})" not in index] == ["README.md"]


def test_the_docs_list_every_setting_that_may_change_on_resume():
    text = (ROOT / "docs/runs.md").read_text(encoding="utf-8")
    assert [key for key in MAY_CHANGE if f"`{key}`" not in text and not key.startswith("trainer.megatron.")] == []


def test_the_docs_list_every_family_and_every_setting_that_is_passed_to_megatron():
    text = (ROOT / "docs/megatron.md").read_text(encoding="utf-8")
    assert [name for name in [*families(), *OF_MODEL, *OF_BUFFERS] if f"`{name}`" not in text] == []


def test_every_recipe_has_a_scenario_and_the_docs_list_every_scenario():
    code = "".join(path.read_text() for path in ROOT.glob("tests/gpu/test_*.py"))
    assert [path.name for path in ROOT.glob("examples/*.yaml") if f'recipe="{path.stem}"' not in code] == []
    text = (ROOT / "docs/gpu-tests.md").read_text(encoding="utf-8")
    assert [name for name in re.findall(r"^def test_(\w+)", code, re.M) if f"`{name}`" not in text] == []


@pytest.mark.parametrize(
    "path",
    [pytest.param(path, marks=[ON_LINUX] * (path.parent.name == "code")) for path in CONFIGS],
    ids=lambda path: f"{path.parent.name}/{path.name}",
)
def test_every_other_example_trains_once_it_is_shrunk(base, models, tmp_path, monkeypatch, path):
    monkeypatch.chdir(ROOT)
    model = models(max_position_embeddings=4096)
    shrunk = [f"model.path={model}", "trainer.steps=1", "rollout.max_new_tokens=4", f"run.dir={tmp_path}"]
    shrunk += {"distill": [f"distill.teacher={model}"]}.get(path.parent.name, [])
    shrunk += ["trainer.workers=1", "rollout.replicas=1", "rollout.max_staleness=0", "reward.workers=1"]
    if "openai/gsm8k" in path.read_text():
        data = base["data.train"]
        shrunk += [f"data.train={data}", "data.subset=null", f"eval.datasets=[{{name: gsm8k, path: {data}}}]"]
    before, after = tiny.read_metrics(rltrain.train(load_config(path, shrunk)))
    name = yaml.safe_load(path.read_text())["eval"]["datasets"][0]["name"]
    assert before[f"eval/{name}/unscored"] == after["reward/unscored"] == 0
    assert after["logprob_gap"] < 1e-4
