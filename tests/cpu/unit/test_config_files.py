"""Config files as people write them, past the limits, and damaged at random."""

import random
import textwrap
from pathlib import Path

import pytest
from damage import damaged

from rltrain import InputError
from rltrain.config.load import dump_config, load_config

CLEAN = """\
model:
  path: some/model
  lora:
    rank: 8
chat:
  system_prompt: Réponds très vite, s'il te plaît
env: {id: gsm8k}
optim:
  lr: 0.000001
eval:
  datasets:
    - name: held
      path: a/b
"""


def load(content):
    Path("a.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config("a.yaml")


VARIANTS = {
    "exponent": CLEAN.replace("0.000001", "1e-6"),
    "tagged": CLEAN.replace("0.000001", "!!float 1E-6"),
    "tabs": CLEAN.replace("  ", "\t"),
    "tabs around values": CLEAN.replace(": ", ":\t").replace("8\n", "8\t# small\n\t\n"),
    "marked": CLEAN.encode("utf-8-sig"),
    "powershell": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "windows": CLEAN.encode("cp1252"),
    "leading zero": CLEAN.replace("8\n", "08\n"),
    "section opened twice": CLEAN.replace("  lora:", "model:\n  lora:"),
    "same value twice": CLEAN + "optim:\n  lr: 0.000001\noptim.lr: 1e-6\n",
    "dotted, then an empty section": "optim.lr: 1e-6\n" + CLEAN.replace("  lr:", "#  lr:"),
    "merge key": CLEAN.replace("rank: 8", "<<: {rank: 4}\n    rank: 8"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_clean_files_settings(name):
    config = load(VARIANTS[name])
    assert (config.optim.lr, config.model.lora.rank) == (1e-6, 8) and config == load(CLEAN)


def test_what_only_looks_like_a_number_or_a_date_stays_as_typed_and_survives_a_dump():
    texts = ["007", "1:30", "2026-01-31", "0x10"]
    config = load(CLEAN + f"seed: 010\nrollout:\n  stop: [{', '.join(texts)}, '1e-6', '-.5']\n")
    assert (config.seed, config.rollout.stop) == (10, [*texts, "1e-6", "-.5"])
    assert load(dump_config(config)).rollout.stop == config.rollout.stop


def test_tabs_and_no_break_spaces_inside_a_text_stay_as_typed():
    text = "-\ta\n\xa0b:\xa0c\td\n"
    spaced = "model.path: m\nenv.id: gsm8k\nchat:\n  system_prompt: |\n" + textwrap.indent(text, "    ")
    for content in (spaced, spaced.replace("  ", "\t")):
        assert load(dump_config(load(content))).chat.system_prompt == text


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))
REFUSED = [
    (CLEAN + "optim:\n  lr: 0.1\n", r'"lr" is given twice \(line 15\)'),
    (CLEAN + "optim.lr: 0.1\n", "gives optim.lr twice, as 1e-06 and as 0.1"),
    (CLEAN.replace("    rank", "\trank"), r"indented with a tab. Use spaces.*\(line 4\)"),
    (CLEAN.replace("- ", "-\t"), r"indented with a tab.*\(line 12\)"),
    ("chat:\n\tsystem_prompt: |\n\t\tif a:\n\t\t\tb\n", r"indented with a tab.*\(line 2\)"),
    (CLEAN.replace("  ", "\xa0\xa0"), r"a no-break space.*\(line 2\)"),
    (CLEAN.replace("path: s", "path:\xa0s"), r"a no-break space.*\(line 3\)"),
    (CLEAN + "seed:\xa01\n", r"a no-break space.*Type the spaces again"),
    (CLEAN + "reward:\n  args:\n    a:\n    \xa0\xa0b: 1\n", r"a no-break space.*\(line 17\)"),
    (CLEAN + "---\nseed: 1\n", "second document"),
    ("chat: {template: {{ messages }}}", "Put quotes around a text that starts with {"),
    ("seed: !!python/object/apply:os.getpid []", "has no meaning here"),
    ("seed: !!bool maybe", "does not fit its !! tag"),
    ("env: &a {args: *a}", r"\*a names no value that ends above it"),
    (BOMB, "aliases written out, it is over 1,048,576 characters"),
    ("seed: " + "[" * 10**5, "nested more than 64 deep"),
    ("env.args." + "a." * 100 + "b: 1\nrun." + "a." * 100 + "b: 1", "nested more than 64 deep"),
    ("#" * (2**20 + 1), "over the limit of 1,048,576 characters"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_what_is_ambiguous_or_past_a_limit_is_refused_with_its_cause(content, message):
    with pytest.raises(InputError, match=message):
        load(content)


def test_an_override_has_the_same_limits():
    for override in ("env.args=" + "[" * 10**5, "a." * 10**4 + "b=1"):
        with pytest.raises(InputError, match="nested more than 64 deep") as refusal:
            load_config(None, [override])
        assert len(str(refusal.value)) < 400


VALUES = ["", "[]", "{}", "[[]]", "[{}]", "{1: 2}", "{~: ~}", "-1", "1e999", "9" * 400, "true", "a:b", ".", "*a", "&a"]
VALUES += ['"\\0"', "a" * 300, "~x", "{id: [1]}", "[{name: 1, env: 2}]", "control", "gymnasium:", "<<", "!!int"]


def test_settings_damaged_at_random_are_read_or_refused():
    draw, outcomes = random.Random(0), set()
    whole = [dump_config(load(text)).splitlines() for text in (CLEAN, "env.id: gymnasium:CartPole-v1")]
    for number in range(600):
        if number % 2:
            content = damaged(CLEAN.encode(), draw)
        else:
            lines = list(draw.choice(whole))
            place = draw.randrange(len(lines))
            lines[place] = f"{lines[place].partition(':')[0]}: {draw.choice(VALUES)}"
            content = "\n".join(lines)
        try:
            outcomes.add(bool(dump_config(load(content))))
        except InputError:
            outcomes.add(False)
    assert outcomes == {True, False}


def test_a_caller_with_its_own_prompts_needs_no_data_and_keeps_the_other_rules():
    settings = {"model.path": "m", "algorithm.minibatch_size": 99}
    with pytest.raises(InputError, match=r"data\.train is not set"):
        load_config(settings)
    assert load_config(settings, needs_data=False).algorithm.minibatch_size == 99
    assert load_config({"preset": "quickstart"}, needs_data=False) == load_config({"preset": "quickstart"})
    with pytest.raises(InputError, match=r"model\.lora\.alpha has no effect without model\.lora\.rank"):
        load_config(settings | {"model.lora.alpha": 4}, needs_data=False)


def test_a_tilde_that_names_no_user_is_part_of_the_name():
    config = load_config({"preset": "quickstart", "model.path": "~no_such_user/model"})
    assert config.model.path == "~no_such_user/model"
    with pytest.raises(InputError, match=r"model\.path is not set"):
        load_config(None, ["run.dir=~no_such_user/run"])


def test_an_adapters_name_that_is_too_long_for_a_file_is_refused():
    with pytest.raises(InputError):
        load_config({"model.path": "m", "model.lora.init": "a" * 300}, needs_data=False)
