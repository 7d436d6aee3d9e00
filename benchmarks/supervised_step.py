"""Times a step of SFT or DPO in rltrain and in TRL, one after the other, on the CPU of an idle Linux machine.

    uv run --group bench python benchmarks/supervised_step.py {sft,dpo} [--data gsm8k/train.jsonl]

Both train all weights of SmolLM2-135M-Instruct in fp32, on the same GSM8K rows in the same order, with the loss on the
responses alone. Each variant runs in a process of its own. Its first step is a warm-up, and is not counted. Speed is
the rows' tokens, prompts included and padding not, per second of the whole step. In DPO, a step's time includes the
reference's pass over its pairs, whenever that was made.
"""

from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from time import perf_counter
from typing import Any

import measuring
from measuring import Steps

BATCH_SIZES, LR = {"sft": 4, "dpo": 2}, 1e-5
VARIANTS: dict[str, dict[str, dict[str, Any]]] = {
    "sft": {
        "rltrain": {},
        "TRL, micro-batch 2": {"micro_batch": 2},
        "TRL, micro-batch 1": {"micro_batch": 1},
        "TRL, micro-batch 4, padding-free": {"micro_batch": 4, "padding_free": True},
        # A block is about a step's tokens. Its rows are others than the step's, so the tokens are counted.
        "TRL, packing": {"micro_batch": 1, "gradient_accumulation_steps": 1, "packing": True, "max_length": 768},
    },
    "dpo": {
        "rltrain": {},
        "rltrain, no checkpointing": {"model.gradient_checkpointing": False},
        # Without precomputing, TRL makes the same passes in one epoch, and holds a second model.
        "TRL, micro-batch 2": {"micro_batch": 2, "precompute_ref_log_probs": True},
        "TRL, micro-batch 1": {"micro_batch": 1, "precompute_ref_log_probs": True},
    },
}
"""By kind. TRL's loss is always its chunked one."""


def user(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def assistant(text: str) -> list[dict[str, str]]:
    return [{"role": "assistant", "content": text}]


def sft_rows(problems: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Those of the warm-up step are cut short. It is there for the optimizer's state and the libraries' set-up."""
    ends = [20] * 4 + [None] * len(problems)
    pairs = [(one["question"][:end], one["answer"][:end]) for one, end in zip(problems, ends, strict=False)]
    return [{"prompt": user(question), "completion": assistant(answer)} for question, answer in pairs]


def dpo_rows(problems: list[dict[str, Any]], earlier_turns: int) -> list[dict[str, Any]]:
    """Dialogues that end in a question, with its solution chosen and another's rejected. No text comes twice."""
    rows, size = [], earlier_turns + 2
    for start in range(0, len(problems), size):
        asked, other, *earlier = problems[start : start + size]
        prompt = [message for one in earlier for message in user(one["question"]) + assistant(one["answer"])]
        responses = {"chosen": assistant(asked["answer"]), "rejected": assistant(other["answer"])}
        rows.append({"prompt": prompt + user(asked["question"]), **responses})
    return rows


TRL_CLASSES = {"sft": ("SFTConfig", "SFTTrainer"), "dpo": ("DPOConfig", "DPOTrainer")}


def timed(owner: type, method: str) -> list[float]:
    """The seconds of each later call."""
    seconds, original = [], getattr(owner, method)

    def call(*args: Any) -> Any:
        started, result = perf_counter(), original(*args)
        seconds.append(perf_counter() - started)
        return result

    setattr(owner, method, call)
    return seconds


def with_reference(seconds: list[float], reference: list[float]) -> list[float]:
    """`reference` has the seconds of its batches, in order and equally many for each step, or none."""
    each, left = divmod(len(reference), len(seconds))
    assert not left
    return [own + sum(reference[step * each : (step + 1) * each]) for step, own in enumerate(seconds)]


def run_rltrain(kind: str, model: str, folder: Path, steps: int, **settings: Any) -> Steps:
    import rltrain

    reference = timed(rltrain.Session, "pair_logprobs")
    run = rltrain.train(
        {
            "kind": kind,
            "model": {"path": model, "dtype": "float32"},
            "data": {"train": folder / "rows.jsonl", "shuffle": False},
            "optim": {"lr": LR, "schedule": "constant"},
            "trainer": {"steps": steps, "batch_size": BATCH_SIZES[kind], "device": "cpu"},
            "run.dir": folder / "run",
            **settings,
        }
    )
    rows = measuring.read_jsonl(run / "metrics.jsonl")
    assert all(row["grad_norm"] > 0 for row in rows)
    seconds = with_reference([row["time/step"] for row in rows], reference)
    return {"seconds": seconds, "tokens": [row["tokens/total"] for row in rows]}


def run_trl(kind: str, model: str, folder: Path, steps: int, micro_batch: int, **settings: Any) -> Steps:
    import trl
    from datasets import Dataset

    make_config, make_trainer = (getattr(trl, name) for name in TRL_CLASSES[kind])
    # Checkpointing is on by default, and slower.
    usual = {"activation_checkpointing": False, "gradient_accumulation_steps": BATCH_SIZES[kind] // micro_batch}
    config = make_config(
        output_dir=str(folder / "run"),
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        optim="adamw_torch_fused",
        per_device_train_batch_size=micro_batch,
        train_sampling_strategy="sequential",
        learning_rate=LR,
        lr_scheduler_type="constant",
        max_steps=steps,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **usual | settings,
    )
    (clock, seconds), data = measuring.trl_clock(), Dataset.from_list(measuring.read_jsonl(folder / "rows.jsonl"))
    reference = timed(make_trainer, "compute_ref_log_probs") if kind == "dpo" else []
    trainer = make_trainer(model, args=config, train_dataset=data, callbacks=[clock])
    trainer.train()
    rows = [row for row in trainer.state.log_history if "grad_norm" in row]
    assert all(row["grad_norm"] > 0 for row in rows)
    totals = [0, *(row["num_tokens"] for row in rows)]
    tokens = [after - before for before, after in pairwise(totals)]
    return {"seconds": with_reference(seconds(), reference), "tokens": tokens}


def main() -> None:
    parser = measuring.parser_for(__doc__, steps=2)
    parser.add_argument("kind", choices=VARIANTS)
    parser.add_argument("--earlier-turns", type=int, default=1, help="in each prompt of DPO")
    parser.add_argument("--only", nargs="+", metavar="VARIANT")
    arguments = parser.parse_args()
    kind, variants = arguments.kind, VARIANTS[arguments.kind]
    if arguments.inside:
        name, folder = arguments.inside[0], Path(arguments.inside[1])
        run: Callable[..., Steps] = run_trl if name.startswith("TRL") else run_rltrain
        measuring.hand_back(folder, run(kind, arguments.model, folder, arguments.steps + 1, **variants[name]))
        return

    if unknown := set(names := arguments.only or list(variants)).difference(variants):
        parser.error(f'there is no variant "{min(unknown)}". Those of {kind} are: {"; ".join(variants)}')
    measuring.compile_kernels()
    count, turns, results = BATCH_SIZES[kind] * (arguments.steps + 1), arguments.earlier_turns, {}
    problems = measuring.read_gsm8k(arguments.data, count * (turns + 2))
    rows = sft_rows(problems[:count]) if kind == "sft" else dpo_rows(problems, turns)
    print(f"{measuring.COLUMNS}\n|---|---|---|---|---|")
    for name in names:
        if result := measuring.measure(name, rows, arguments.threads):
            results[name] = result
            print(result.row(name), flush=True)
    measuring.print_ratios(results)
    measuring.exit_on_failures(names, results)


if __name__ == "__main__":
    main()
