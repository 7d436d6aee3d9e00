"""A secret goes to the code that was meant to have it, and into no file, tracker or page."""

from pathlib import Path

import pytest
import tiny

from rltrain import InputError, cli
from rltrain.errors import RltrainError

KEY = "q7Lm2Xw9Zr4Tb8Nc5Vd1"
REWARD = f"""
def score(response, api_key):
    assert api_key == {KEY[::-1]!r}[::-1]
    if "7" in response:
        raise ValueError(f"the server refused {{api_key}}")
    return sum(map(str.isdigit, response))
"""


def holding_the_key(folder):
    return [path for path in Path(folder).rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    "setting",
    [
        f"reward.args.api_key={KEY}",
        f"reward.args={{headers: {{Authorization: Bearer {KEY}}}}}",
        f"reward.args.token={KEY}",
        f"reward.args.anything=sk-{KEY}",
        f"reward.args.database=postgres://me:{KEY}@localhost/db",
        f"reward.args.api_key=[{KEY}",
        f"env.args.apiKey={KEY}",
        f"agent.tools=[{{id: tools.py:search, args: {{password: {KEY}}}}}]",
        f"reward.terms=[{{function: reward.py:score, args: {{hf_token: {KEY}}}}}]",
    ],
)
def test_a_secret_in_a_setting_is_refused_without_repeating_it(base, capsys, setting):
    assert cli.main(["train", *(f"{key}={value}" for key, value in base.items()), setting, "run.dir=run"]) == 2
    said = "".join(capsys.readouterr())
    assert "write env:" in said and KEY not in said and not Path("run").exists()


def test_a_key_that_the_shell_has_put_into_a_longer_argument_is_refused(train, monkeypatch):
    monkeypatch.setenv("SCORER_TOKEN", KEY)
    with pytest.raises(InputError, match="holds a secret"):
        train(**{"reward.args.url": f"http://localhost/hooks/{KEY}/score"})


def test_the_copy_of_the_code_in_a_runs_folder_lacks_the_keys_that_are_written_in_it(train):
    kept = "def score(response, answer_key='solution_column'):\n    return len(response)  # caf\xe9\n"
    keys = f"API_KEY: str = '{KEY}'\nHEADERS = {{'X-Api-Key': \"{KEY}\"}}\nCLIENT = dict(a=['sk-{KEY}'])\n"
    Path("reward.py").write_text(keys + kept, encoding="utf-8")
    folder = train(**{"reward.function": "reward.py:score", "trainer.steps": 1})
    copy = (folder / "code/step_0/reward.py").read_text(encoding="utf-8")
    assert not holding_the_key(folder) and copy == keys.replace("sk-", "").replace(KEY, "REDACTED") + kept


def test_arguments_that_only_sound_like_secrets_are_kept(train):
    Path("reward.py").write_text("def score(response, answer_key, stop_token, secret, api_key):\n    return secret\n")
    given = {"answer_key": "solution", "stop_token": "<end>", "secret": 7, "api_key": "EMPTY"}
    folder = train(**{"reward.function": "reward.py:score", "reward.args": given, "trainer.steps": 1})
    assert tiny.read_metrics(folder)[0]["reward/mean"] == 7


def test_a_named_variable_reaches_the_reward_and_no_file_page_or_message(train, monkeypatch, capsys, tmp_path):
    import wandb

    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb_home"))
    Path("reward.py").write_text(REWARD)
    settings = {"reward.function": "reward.py:score", "reward.args.api_key": "env:SCORER_KEY", "rollout.save": True}
    with pytest.raises(InputError, match="SCORER_KEY, which is not set"):
        train(**settings)
    monkeypatch.setenv("SCORER_KEY", KEY)
    try:
        folder = train(**settings, **{"log.wandb": "tests", "log.tensorboard": True})
    finally:
        wandb.teardown()
    assert cli.main(["train", "run.dir=run", "trainer.steps=4", "log.wandb=null"]) == 0
    monkeypatch.delenv("SCORER_KEY")
    assert cli.main(["report", "run", "--to", "page.html"]) == 0
    metrics = tiny.read_metrics(folder)
    assert any(row["reward/errors"] for row in metrics) and all(row["reward/mean"] > 0 for row in metrics)
    said = "".join(capsys.readouterr())
    assert "the server refused" in said and KEY not in said and holding_the_key(tmp_path) == []


def test_a_run_that_stored_a_secret_goes_on_and_writes_it_no_more(train, monkeypatch):
    Path("reward.py").write_text(REWARD)
    with monkeypatch.context() as patch:
        patch.setenv("SCORER_KEY", KEY)
        folder = train(**{"reward.function": "reward.py:score", "reward.args.api_key": "env:SCORER_KEY"})
    config = folder / "config.yaml"
    config.write_text(config.read_text().replace("env:SCORER_KEY", KEY))
    assert cli.main(["report", "run", "--to", "page.html"]) == 0 and holding_the_key(".") == [Path("run/config.yaml")]
    assert cli.main(["train", "run.dir=run", "trainer.steps=4"]) == 0
    assert tiny.read_metrics(folder)[-1]["reward/mean"] > 0 and holding_the_key(".") == []


# Each text puts the key across the place where it is cut.
CUT = """
import json

def score(response, level, api_key):
    if level % 2:
        raise ValueError("." * 288 + api_key)
    return "." * 67 + api_key

class Service:
    def __init__(self, api_key):
        self._key = api_key

    def peek(self):
        if not hasattr(self, "_called"):
            self._called = True
            raise ValueError("." * 288 + self._key)
        return "." * 188 + self._key + "." * 400

def note(transcript):
    with open("results", "a") as file:
        file.writelines(json.dumps(said["content"]) + "\\n" for said in transcript if said["role"] == "tool")
    return 0
"""


@pytest.mark.parametrize("level", [0, 1], ids=["returned", "raised"])
def test_no_part_of_a_key_is_left_where_a_rewards_failure_is_cut_short(train, monkeypatch, capsys, level):
    Path("cut.py").write_text(CUT)
    monkeypatch.setenv("SCORER_KEY", f"{KEY}\n")  # As when it comes from a file.
    data = tiny.write_jsonl(Path("rows.jsonl"), [{"prompt": "a?", "level": level}] * 3)
    with pytest.raises(RltrainError) as caught:
        train(**{"data.train": data, "reward.function": "cut.py:score", "reward.args.api_key": "env:SCORER_KEY"})
    said = "".join([*capsys.readouterr(), str(caught.value), *map(Path.read_text, Path().glob("run/*.jsonl"))])
    assert "....env:SCORER" in said and KEY[:8] not in said


def test_the_policy_reads_no_part_of_a_key_that_a_tool_repeats(train, monkeypatch):
    Path("cut.py").write_text(CUT)
    monkeypatch.setenv("SCORER_KEY", KEY)
    agent = {"tools": [{"id": "cut.py:Service", "args": {"api_key": "env:SCORER_KEY"}}], "max_observation_chars": 400}
    agent |= {"call_format": f"{tiny.SUPPORT / 'agent_code.py'}:ALWAYS", "max_turns": 3}
    rollout = {"prompts_per_step": 1, "group_size": 2, "stop": tiny.TOKENS}
    train(agent=agent, rollout=rollout, **{"reward.function": "cut.py:note", "trainer.steps": 1})
    results = Path("results").read_text().splitlines()
    assert len(results) == 4 and all("....env:SCORER" in result and KEY[:8] not in result for result in results)


def test_a_key_that_the_reward_reads_by_itself_reaches_no_file(train, monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", key := KEY.swapcase())
    Path("reward.py").write_text(
        "import os\n\ndef score(response):\n    if '7' in response:\n"
        "        raise ValueError('refused: /search?k=' + os.environ['SEARCH_API_KEY'])\n    return len(response)\n"
    )
    folder = train(**{"reward.function": "reward.py:score"})
    assert "/search?k=env:SEARCH_API_KEY" in (folder / "warnings.jsonl").read_text()
    assert [path for path in folder.rglob("*") if path.is_file() and key.encode() in path.read_bytes()] == []
