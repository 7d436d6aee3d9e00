"""Vision-language models, against transformers' own processor and forward pass."""

import random
import runpy
import shutil
from io import BytesIO
from pathlib import Path

import numpy as np
import peft
import pytest
import tiny
import tiny_vision
import torch
import warm
from parity import EXACT, assert_same_training
from PIL import Image
from safetensors.torch import load_file
from tiny_vision import FAMILIES, TILE, Oracle, picture

import rltrain
from rltrain import InputError
from rltrain.backends.fsdp import Compute, FsdpScorer
from rltrain.config.load import load_config
from rltrain.config.schema.model import ModelConfig
from rltrain.models.capabilities import choose_decoder
from rltrain.models.decoding.batch_decoder import CachedDecoder, UncachedDecoder
from rltrain.models.decoding.paged_decoder import PagedDecoder
from rltrain.models.loading import inspect_model
from rltrain.runs import rollout_files
from rltrain.types import Segment, StopReason, Trajectory

ROOT = Path(__file__).parents[3]
ONE, ANOTHER, WIDE, TALL = picture(1), picture(2), picture(3, 40, 20), picture(4, 9, 33)
PROMPTS = [("a@b", (ONE,)), ("a@b", (ANOTHER,)), ("abc", ()), ("@@c", (WIDE, ONE)), ("@@c", (WIDE, ANOTHER))]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return {family: tiny_vision.make_model(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


@pytest.fixture(params=FAMILIES)
def path(paths, request):
    return paths[request.param]


def make_trajectories(oracle, prompts=PROMPTS, seed=0):
    """A group's first attempt has one turn. Its second has two, each followed by a picture, and then a new segment."""
    draw, made = random.Random(seed), []

    def extend(segment, ids, sampled, images=()):
        added = Segment(ids, [sampled] * len(ids), [-1.0 * sampled] * len(ids), [sampled - 1] * len(ids))
        for name in ("token_ids", "loss_mask", "logprobs", "versions"):
            setattr(segment, name, np.append(getattr(segment, name), getattr(added, name)))
        segment.images += images

    def turn(segment, text, images):
        extend(segment, oracle.prompt(text, images), False, images)
        extend(segment, draw.choices(range(len(tiny.TOKENS)), k=draw.randint(1, 4)), True)
        return segment

    for group, (text, images) in enumerate(prompts):
        short, long = (turn(Segment([], [], [], []), text, images) for _ in range(2))
        later = []
        if images:
            extend(turn(long, "@d", (TALL,)), oracle.prompt("@", (WIDE,)), False, (WIDE,))
            later = [turn(Segment([], [], [], []), "e@", (TALL,))]
        made += [Trajectory(s, draw.random(), StopReason.STOP, group, group) for s in ([short], [long, *later])]
    return made


class Weighted:
    """Gives each trajectory its own weight, so that a mix-up between rows shows."""

    needs_entropy = False

    def __init__(self, rows=None):
        self.rows = rows

    def take(self, rows):
        return Weighted(rows)

    def __call__(self, outputs):
        return (outputs.scores.where(outputs.mask, 0).sum(1) * (torch.tensor(self.rows) - 4.5)).sum() / 100, {}


def assert_scores(scorer, oracle, trajectories):
    expected = torch.nn.utils.rnn.pad_sequence([oracle.scores(t).detach() for t in trajectories], batch_first=True)
    torch.testing.assert_close(scorer.score(trajectories), expected, atol=2e-5, rtol=1e-5)


def test_expanded_text_has_the_processors_ids_and_collapses_again(path):
    info, oracle, draw = inspect_model(path, False), Oracle(path), random.Random(0)
    sizes = [(1, 1), (TILE, TILE), (TILE + 1, TILE), (33, 11), (11, 33), (64, 3), (49, 49), (17, 51)]
    sizes += [(draw.randint(1, 4 * TILE), draw.randint(1, 4 * TILE)) for _ in range(40)]
    content = [{"type": "image"}, {"type": "image"}, {"type": "text", "text": "a"}]
    messages = [{"role": "user", "content": content}]
    text = info.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    for size in sizes:
        images = picture("red", *size), WIDE
        ids = info.tokenizer.encode(info.vision.expand(text, images), add_special_tokens=False)
        assert ids == oracle.prompt("@@a", images), size
        assert info.vision.collapse(ids, images) == info.tokenizer.encode(text, add_special_tokens=False)
    assert info.vision.processor_args == oracle.arguments
    assert (info.context_length, info.vocabulary) == (4096, len(info.tokenizer))
    assert info.stop_ids >= {tiny.END, oracle.processor.image_token_id}


def test_a_small_picture_is_not_enlarged_and_a_huge_one_is_held_to_the_processors_limit(path):
    vision, oracle, huge = inspect_model(path, False).vision, Oracle(path), picture(5, 400, 300)
    by_default = [
        oracle.processor(text=vision.placeholder, images=[Image.open(BytesIO(image))])["input_ids"][0]
        for image in (ONE, huge)
    ]
    assert vision.length(ONE) == 4 < by_default[0].count(vision.placeholder_id)
    assert vision.length(huge) == by_default[1].count(vision.placeholder_id)


def test_black_lines_on_a_transparent_ground_stay_visible(paths):
    drawing, file = Image.new("RGBA", (4, 4)), BytesIO()
    drawing.putpixel((0, 0), (0, 0, 0, 255))
    drawing.save(file, "PNG")
    opened = inspect_model(paths["qwen3_vl"], False).vision.open(file.getvalue())
    assert [opened.getpixel((x, 0)) for x in (0, 1)] == [(0, 0, 0), (255, 255, 255)]


def test_bad_pictures_and_a_missing_extra_are_named(path, models, monkeypatch):
    vision = inspect_model(path, False).vision
    for images, message in [([ONE, ONE], r"2 image\(s\) for 1"), ([b"no"], "not an image"), ([ONE[:200]], "be read")]:
        with pytest.raises(ValueError, match=message):
            vision.expand(vision.placeholder, images)
    trajectories = make_trajectories(Oracle(path), PROMPTS[:1])[:1]
    with pytest.raises(InputError, match="Only Qwen3-VL and SmolVLM"):
        tiny.make_backend(models()).score(trajectories)
    trajectories[0].segments[0].images = ()
    with pytest.raises(InputError, match=r"has 4 .* tokens, and its 0 image"):
        tiny.make_backend(path).score(trajectories)
    monkeypatch.setattr("rltrain.models.vision.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"needs torchvision.*--extra vision"):
        inspect_model(path, False)


@pytest.mark.parametrize("settings", [{}, {"forward": "plain", "tokens": 150, "gradient_checkpointing": True}], ids=str)
def test_log_probs_and_gradients_equal_transformers_own(path, tmp_path, settings):
    oracle = Oracle(path)
    trajectories = make_trajectories(oracle)
    sum((i - 4.5) / 100 * oracle.scores(trajectory).sum() for i, trajectory in enumerate(trajectories)).backward()
    backend = tiny.make_backend(path, optim={"max_grad_norm": None}, **settings)
    assert backend.network.packed == (not settings)
    assert_scores(backend, oracle, trajectories)
    actual = tiny.take_gradients(backend, lambda: tiny.step(backend, trajectories, Weighted(), 0.0), tmp_path / "a")
    assert all(gradient.any() for name, gradient in actual.items() if name.endswith("weight"))
    tiny.assert_same_tensors(actual, {name: parameter.grad for name, parameter in oracle.model.named_parameters()})


def test_a_micro_batch_encodes_each_picture_once_and_shares_only_equal_ones(paths):
    oracle, backend, seen = Oracle(paths["qwen3_vl"]), tiny.make_backend(paths["qwen3_vl"], tokens=10**4), []
    tower = backend.network.model.model.visual
    tower.register_forward_pre_hook(lambda _, args, kwargs: seen.append(len(kwargs["grid_thw"])), with_kwargs=True)
    backend.score(make_trajectories(oracle))
    assert seen == [4]
    ids = oracle.prompt("@a", [ONE])
    one, another = (Segment.from_turn(ids, [7], [0.0], [0], images=(image,)) for image in (ONE, ANOTHER))
    before = ids.index(oracle.processor.image_token_id)
    assert [tiny.computed_tokens(backend, one, other) for other in (one, another)] == [len(ids), 2 * len(ids) - before]


@pytest.mark.parametrize("decoder", [PagedDecoder, CachedDecoder, UncachedDecoder])
@torch.no_grad()
def test_rows_that_fork_after_pictures_decode_as_transformers_reads_them(path, decoder):
    oracle = Oracle(path)
    network = tiny.make_backend(path, forward="auto" if decoder is PagedDecoder else "plain").network
    assert network.packed if decoder is PagedDecoder else choose_decoder(network) is CachedDecoder
    rows, decoding = [(oracle.prompt(text, images), images) for text, images in PROMPTS], decoder(network)
    logits = [decoding.start([ids for ids, _ in rows], [images for _, images in rows])]
    expected = [oracle.logits(*row)[-1] for row in rows]
    for parents, tokens in [([3, 1, 2, 3, 4, 0], [7, 8, 9, 10, 11, 12]), ([5, 2, 0], [13, 14, 15])]:
        logits.append(decoding.advance(parents, tokens))
        rows = [([*rows[parent][0], token], rows[parent][1]) for parent, token in zip(parents, tokens, strict=True)]
        expected += [oracle.logits(*row)[-1] for row in rows]
    torch.testing.assert_close(torch.cat(logits), torch.stack(expected), atol=2e-5, rtol=1e-5)


def test_the_export_and_the_synced_names_are_those_of_the_checkpoint(path, tmp_path):
    backend, trajectories = tiny.make_backend(path), make_trajectories(Oracle(path), PROMPTS[2:4])
    tiny.step(backend, trajectories, Weighted(), 0.01)
    backend.export(tmp_path)
    Oracle(path).processor.save_pretrained(tmp_path)
    assert_scores(backend, Oracle(tmp_path), trajectories)
    sent = backend.send_weights(dict)
    assert sent.keys() == load_file(Path(path) / "model.safetensors").keys()
    torch.testing.assert_close(sent, load_file(tmp_path / "model.safetensors"), rtol=0, atol=0)


@pytest.mark.parametrize("targets", [[], ["q_proj", "mlp.up_proj"]], ids=str)
def test_lora_adapts_only_the_language_model_and_its_export_loads(path, tmp_path, targets):
    oracle, backend = Oracle(path), tiny.make_backend(path, lora={"rank": 2, "target_modules": targets})
    trajectories = make_trajectories(oracle, PROMPTS[2:4])
    tiny.step(backend, trajectories, Weighted(), 0.05)
    names = backend.send_weights(lambda weights: [name for name, _ in weights])
    assert len(names) == 2 * oracle.model.config.text_config.num_hidden_layers * (len(targets) or 7)
    assert all(name.startswith(("model.language_model.", "model.text_model.")) for name in names)
    assert_scores(backend.without_adapter(), oracle, trajectories)
    assert (backend.score(trajectories) - backend.without_adapter().score(trajectories)).abs().max() > 0.01
    backend.export(tmp_path)
    peft.PeftModel.from_pretrained(oracle.model, tmp_path)
    assert_scores(backend, oracle, trajectories)
    continued = ModelConfig(lora={"rank": 2, "alpha": 4, "init": str(tmp_path)})
    reference = FsdpScorer.frozen("reference", path, continued, Compute(torch.device("cpu"), torch.float32))
    assert_scores(reference, oracle, trajectories)


def test_a_critic_reads_the_pictures(path, tmp_path):
    critic, trajectories = tiny.make_backend(path, "critic"), make_trajectories(Oracle(path), PROMPTS[:2])[::2]
    for _ in range(2):
        tiny.step(critic, trajectories, Weighted(), 0.01)
    critic.export(tmp_path)
    Oracle(path).processor.save_pretrained(tmp_path)
    oracle, head = Oracle(tmp_path), load_file(tmp_path / "value_head.safetensors")
    values = critic.score(trajectories)
    assert (values[0, 0] - values[1, 0]).abs() > 1e-3
    for row, (segment,) in zip(values, (t.segments for t in trajectories), strict=True):
        hidden = oracle.model.model(**oracle.inputs(segment.token_ids.tolist(), segment.images)).last_hidden_state[
            0, :-1
        ]
        expected = hidden[torch.tensor(segment.loss_mask[1:])] @ head["weight"][0] + head["bias"]
        torch.testing.assert_close(row[: len(expected)], expected, atol=2e-5, rtol=1e-5)


def test_bf16_agrees_with_fp32(path):
    trajectories = make_trajectories(Oracle(path), PROMPTS[2:4])
    reduced, exact = (tiny.make_backend(path, dtype=dtype) for dtype in (torch.bfloat16, torch.float32))
    reduced, exact = (tiny.step(backend, trajectories, Weighted(), 0.0) for backend in (reduced, exact))
    assert reduced.grad_norm == pytest.approx(exact.grad_norm, rel=0.1)
    assert (reduced.scores - exact.scores).abs().max() < 0.1


def test_a_tiny_model_learns_a_task_that_only_the_picture_answers(train, path, tmp_path):
    rows = []
    for colour, answer in {"red": "3", "blue": "7"}.items():
        (tmp_path / f"{colour}.png").write_bytes(picture(colour))
        rows.append({"prompt": "<image>?", "images": [f"{colour}.png"], "answer": answer})
    data = tiny.write_jsonl(tmp_path / "colours.jsonl", rows)
    settings = {
        "model.path": path,
        "data.train": data,
        "reward.function": f"{tiny.REWARDS}:first_character",
        "eval.datasets": [{"name": "all", "path": data}],
        "rollout": {"prompts_per_step": 2, "group_size": 48, "max_new_tokens": 2, "temperature": 0.7},
        "trainer.steps": 24,
    }
    folder = train(callbacks=tiny.once_learnt(), **settings)
    _, *steps = tiny.read_metrics(folder)
    # Without the picture, the best answer is right half of the time.
    assert steps[0]["reward/mean"] < 0.15 and steps[-1]["reward/mean"] > 0.7 and steps[-1]["eval/all/reward"] == 1
    assert max(row["logprob_gap"] for row in steps) < 1e-4
    oracle = Oracle(folder / "model")
    for colour, answer in [("red", "3"), ("blue", "7")]:
        images = [picture(colour)]
        assert tiny.TOKENS[oracle.logits(oracle.prompt("@?", images), images)[-1].argmax()] == answer


def test_the_example_trains_once_it_is_shrunk(paths, tmp_path):
    draw = runpy.run_path(str(ROOT / "examples/pictures/draw.py"))["write"]
    for split in ("train", "test"):
        draw(tmp_path / "data/pictures", split, 4)
    (tmp_path / "examples/pictures").mkdir(parents=True)
    shutil.copy(ROOT / "examples/pictures/reward.py", tmp_path / "examples/pictures")
    shrunk = [f"model.path={paths['idefics3']}", "trainer.steps=1", "reward.workers=1", "run.dir=run"]
    before, after = tiny.read_metrics(rltrain.train(load_config(ROOT / "examples/pictures/config.yaml", shrunk)))
    assert before["eval/dots/unscored"] == after["reward/unscored"] == 0
    assert after["logprob_gap"] < 1e-4


@pytest.mark.ray
@pytest.mark.usefixtures("cluster")
class TestWorkers:
    @pytest.mark.parametrize(
        ("family", "changes", "cp"),
        [
            ("qwen3_vl", {"model.gradient_checkpointing": True}, 1),
            ("qwen3_vl", {}, 2),
            ("idefics3", {"algorithm.advantage": "gae", "critic.lr": 0.02, "algorithm.kl.coef": 0.5}, 1),
            ("idefics3", {"model.lora.rank": 2, "algorithm.kl.coef": 0.5}, 1),
        ],
        ids=str,
    )
    def test_two_train_as_one_does_when_only_some_have_pictures(self, paths, tmp_path, family, changes, cp):
        oracle = Oracle(paths[family])
        # In the last step one worker has the only picture, and in the first nobody has any.
        steps = [make_trajectories(oracle, prompts) for prompts in (PROMPTS[2:3], PROMPTS[1:4], PROMPTS[1:3])]
        steps[2] = steps[2][1:3]
        steps[2][1].group = steps[2][0].group
        for step, trajectories in enumerate(steps, 1):
            rollout_files.write(rollout_files.path_for(tmp_path, step), trajectories, None, 1.0)

        def run(name, **trainer):
            own = {"trainer": {"micro_batch_tokens": 80, **trainer}, "run": {"dir": tmp_path / name, "save_every": 1}}
            return rltrain.train({**EXACT, "model.path": paths[family], "rollout.load": tmp_path, **changes, **own})

        with warm.off_cluster():
            alone = run("alone")
        assert_same_training(run("two", workers=2, parallel={"cp": cp}), alone)
