"""`rltrain export`, against the loaders of transformers and PEFT. Sharded checkpoints are tested with their workers."""

import platform
import shutil
import subprocess
from pathlib import Path

import fork_server
import peft
import pytest
import tiny
import tiny_vision
import torch
from parity import save_rollouts, stored
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

import rltrain
from rltrain.cli import main
from rltrain.tools.export import language as export_language

IDS = torch.tensor([[0, 2, 7, 17, 9, 1, 3, 8]])
TEMPLATE = "{% for m in messages %}{{ m.content }}#{% endfor %}"


@pytest.fixture(scope="module")
def trained(models, tmp_path_factory):
    """`trained(family, **changes)` is a run with three checkpoints. It samples nothing, which is quickest."""
    saved, finished = save_rollouts(tmp_path_factory.mktemp("rollouts")), {}

    def run(family="llama", **changes):
        if (key := repr((family, changes))) not in finished:
            settings = {"model.path": models(family), "rollout.load": saved, "check.on_breach": "warn"}
            settings |= {"optim.lr": 0.01, "run": {"dir": tmp_path_factory.mktemp("run"), "save_every": 1}}
            finished[key] = rltrain.train({**settings, **changes})
        return finished[key]

    return run


def export(source, *arguments, to="out"):
    assert main(["export", str(source), "--to", to, *map(str, arguments)]) == 0
    return Path(to)


def refusal(capsys, *arguments, status=2):
    before = set(Path().iterdir())
    capsys.readouterr()
    assert main(["export", *map(str, arguments)]) == status
    assert set(Path().iterdir()) == before
    return capsys.readouterr().err


def logits(model):
    with torch.no_grad():
        return model(IDS).logits


def with_adapter(base, folder):
    return peft.PeftModel.from_pretrained(tiny.load_oracle(base), folder).eval()


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {"algorithm.advantage": "gae"}), ("qwen2", {"model.freeze_embeddings": True}), ("qwen3_moe", {})],
)
def test_a_checkpoint_becomes_the_model_of_its_step(trained, models, family, changes):
    run = trained(family, **changes)
    weights = stored(run / "checkpoints/step_2/policy", "weights")
    untrained = dict(tiny.load_oracle(models(family)).named_parameters())
    exported = dict(tiny.load_oracle(export(run / "checkpoints/step_2")).named_parameters())
    torch.testing.assert_close(exported, untrained | weights, rtol=0, atol=0)
    assert not any(torch.equal(weights[name], untrained[name]) for name in weights)
    assert AutoTokenizer.from_pretrained("out").chat_template == tiny.TEMPLATE

    for to, source in [("last", run / "checkpoints/step_3"), ("copy", run)]:
        files = [
            {p.name: p.read_bytes() for p in folder.iterdir()} for folder in (export(source, to=to), run / "model")
        ]
        assert files[0] == files[1]


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "qwen3_moe"])
def test_a_lora_checkpoint_becomes_an_adapter_or_a_merged_model_that_computes_the_same(trained, models, family):
    run, base = trained(family, **{"model.lora.rank": 2}), models(family)
    expected = logits(with_adapter(base, run / "model"))
    assert (expected - logits(tiny.load_oracle(base))).abs().max() > 0.01
    assert torch.equal(logits(with_adapter(base, export(run))), expected)
    assert not torch.equal(logits(with_adapter(base, export(run / "checkpoints/step_1", to="early"))), expected)
    merged = export(run, "--merge", to="merged")
    assert not (merged / "adapter_config.json").exists()
    torch.testing.assert_close(logits(tiny.load_oracle(merged)), expected, rtol=0, atol=1e-5)


def test_an_adapter_that_peft_wrote_is_merged_and_a_run_that_began_with_it_exports_without_it(trained, models):
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False, use_rslora=True)
    theirs = peft.get_peft_model(tiny.load_oracle(models()), settings).eval()
    theirs.save_pretrained("adapter", save_embedding_layers=False)
    torch.testing.assert_close(logits(tiny.load_oracle(export("adapter", "--merge"))), logits(theirs))

    run = trained(**{"model.path": str(Path("adapter").absolute())})
    shutil.rmtree("adapter")
    exported = with_adapter(models(), export(run, to="continued"))
    assert torch.equal(logits(exported), logits(with_adapter(models(), run / "model")))


def test_the_run_s_chat_template_goes_with_the_adapter_and_on_into_the_merged_model(trained):
    adapter = export(trained(**{"model.lora.rank": 2, "chat.template": TEMPLATE}))
    for folder in (adapter, export(adapter, "--merge", to="merged")):
        assert AutoTokenizer.from_pretrained(folder).chat_template == TEMPLATE


def test_a_vision_model_is_merged_with_its_processor(trained, tmp_path):
    base = tiny_vision.make_model(tmp_path / "base")
    run = trained(**{"model.path": base, "model.lora.rank": 2})
    load = AutoModelForImageTextToText.from_pretrained
    expected = logits(peft.PeftModel.from_pretrained(load(base), run / "model"))
    assert (expected - logits(load(base))).abs().max() > 1e-3
    torch.testing.assert_close(logits(load(export(run, "--merge"))), expected, rtol=0, atol=1e-5)
    ours, theirs = (AutoProcessor.from_pretrained(folder) for folder in ("out", base))
    assert ours.image_processor.size.longest_edge == theirs.image_processor.size.longest_edge
    assert ours.chat_template == theirs.chat_template
    assert "AutoModelForImageTextToText.from_pretrained(folder)" in Path("out/README.md").read_text("utf-8")


def test_a_base_that_has_moved_can_be_named_and_another_is_refused(trained, models, tmp_path, capsys):
    base = shutil.copytree(models(), tmp_path / "base")
    run, moved = trained(**{"model.path": str(base), "model.lora.rank": 2}), base.rename(tmp_path / "moved")
    assert "has moved, set model.path" in refusal(capsys, run, "--to", "out")
    assert peft.PeftConfig.from_pretrained(export(run, f"model.path={moved}")).base_model_name_or_path == str(moved)

    weights = {name: tensor * 2 for name, tensor in load_file(moved / "model.safetensors").items()}
    save_file(weights, moved / "model.safetensors", {"format": "pt"})
    assert "other frozen weights" in refusal(capsys, run, "--to", "other", f"model.path={moved}")
    assert "another model" in refusal(capsys, run, "--to", "other", f"model.path={models(num_hidden_layers=1)}")


def test_a_damaged_checkpoint_is_refused_and_stays_where_it_is(trained, capsys):
    run = shutil.copytree(trained(**{"model.lora.rank": 2}), Path("run"))
    file = run / "checkpoints/step_3/policy/weights.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    assert "step_3 is not a complete checkpoint: policy/weights.safetensors" in refusal(capsys, run, "--to", "out")
    assert file.exists()


def test_nothing_is_replaced_even_if_it_appears_during_the_export(trained, capsys, monkeypatch):
    run, write = trained(**{"model.lora.rank": 2}), export_language.write_trained

    def overtaken(*arguments):
        Path("out").mkdir()
        Path("out/mine").write_text("kept")
        write(*arguments)

    monkeypatch.setattr(export_language, "write_trained", overtaken)
    assert main(["export", str(run), "--to", "out"]) == 2
    assert "out already exists" in refusal(capsys, run, "--to", "out")
    assert sorted(map(str, Path().rglob("*"))) == ["out", str(Path("out/mine"))]


@pytest.mark.posix
def test_a_write_that_fails_leaves_nothing_behind(trained, capsys):
    import resource

    run, limits = trained(**{"model.lora.rank": 2}), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        message = refusal(capsys, run, "--merge", "--to", "out", status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"Cannot write {Path('out').absolute()}: File too large" in message


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("{run}", "required: --to"),
        ("{run} --to out --merge", "--merge has no effect"),
        ("{run} --to out model.path=other", "model.path has no effect on this export. It copies"),
        ("{run}/checkpoints/step_1 --to out optim.lr=1", "optim.lr has no effect on this export. It takes model.path"),
        ("{run}/checkpoints/step_9 --to out", "does not exist"),
        ("{run}/checkpoints --to out", "is not a model, an adapter, a run or a checkpoint"),
        ("{run}/config.yaml --to out", "is a file"),
        ("{run} --to {run}/config.yaml/out", "Cannot write"),
        ("{model} --to out", "nothing to export"),
    ],
)
def test_bad_input_is_refused_by_name(trained, models, capsys, given, message):
    run = trained("llama", **{"algorithm.advantage": "gae"})
    assert message in refusal(capsys, *(word.format(run=run, model=models()) for word in given.split()))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is told to keep freed memory")
def test_memory_that_training_freed_is_returned_before_the_final_model_is_loaded(models):
    code = f"""
import pathlib, psutil, torch
from rltrain.config.schema.model import ModelConfig
from rltrain.models.cpu.allocator import keep_freed_memory
from rltrain.models.export import export_model

keep_freed_memory()
torch.ones(2**29, dtype=torch.uint8)
held = psutil.Process().memory_info().rss
export_model({models("llama")!r}, ModelConfig(), [], [], pathlib.Path("out"), is_critic=False)
print(held - psutil.Process().memory_info().rss)
"""
    # In a process of its own: in this one, the result depends on what earlier tests have allocated.
    assert int(subprocess.check_output(fork_server.python(code))) > 2**28
