"""Times a GRPO step in rltrain and in TRL, one after the other, on the CPU of an otherwise idle Linux machine.

    uv run --group bench python benchmarks/grpo_step.py [--data gsm8k/train.jsonl] [--new-tokens 256]

Both train all weights of SmolLM2-135M-Instruct in fp32, on the same GSM8K prompts in the same order, with the same
reward. Each variant runs in a process of its own. Its first step is a warm-up, and is not counted. Speed is
sampled tokens per second of the whole step. rltrain's phases are then set against their floors on this machine.
"""

import statistics
import time
import zlib
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import measuring
from measuring import TUNED_ALLOCATOR, Steps

PROMPTS, GROUP, LR = 2, 8, 1e-6
CONTINUOUS_BATCHING = {
    "use_transformers_continuous_batching": True,
    # Left alone, its cache takes half of the machine's memory.
    "transformers_continuous_batching_config": {"page_size": 32, "num_blocks": 768, "max_batch_tokens": 256},
}
VARIANTS: dict[str, dict[str, Any]] = {
    "rltrain": {},
    "rltrain, checkpointing": {"model.gradient_checkpointing": True},
    "rltrain, 1,024 tokens a pass": {"trainer.micro_batch_tokens": 1024},
    "TRL, micro-batch 8": {"micro_batch": 8},
    "TRL, micro-batch 4": {"micro_batch": 4},
    "TRL, micro-batch 2": {"micro_batch": 2},
    "TRL, micro-batch 1": {"micro_batch": 1},
    "TRL, micro-batch 4, static cache": {"micro_batch": 4, "cache_implementation": "static"},
    "TRL, micro-batch 2, static cache": {"micro_batch": 2, "cache_implementation": "static"},
    "TRL, micro-batch 4, continuous batching": {"micro_batch": 4, **CONTINUOUS_BATCHING},
    "TRL, micro-batch 1, checkpointing": {"micro_batch": 1, "activation_checkpointing": True},
    f"TRL, micro-batch 4, {TUNED_ALLOCATOR}": {"micro_batch": 4},
}


def reward(response: str) -> float:
    """The model solves nothing in so few tokens, and rltrain would skip the tied groups. A hash never ties."""
    return zlib.crc32(response.encode()) / 2**32


def run_rltrain(model: str, folder: Path, steps: int, new_tokens: int, **settings: Any) -> Steps:
    import rltrain

    found: Steps = defaultdict(list)

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(session: Any, *args: Any) -> Any:
            started, result = time.perf_counter(), method(session, *args)
            found[method.__name__].append(time.perf_counter() - started)
            if method.__name__ == "forward_backward":
                parts = [(s.token_ids, s.loss_mask) for t in args[0].trajectories for s in t.segments]
                found["responses"].append([(ids[~sampled].tolist(), ids[sampled].tolist()) for ids, sampled in parts])
            return result

        return call

    for name in ("forward_backward", "optim_step"):
        setattr(rltrain.Session, name, timed(getattr(rltrain.Session, name)))
    run = rltrain.train(
        {
            "model": {"path": model, "dtype": "float32"},
            "data": {"train": folder / "rows.jsonl", "shuffle": False},
            "reward.function": f"{__file__}:reward",
            "rollout": {"prompts_per_step": PROMPTS, "group_size": GROUP, "max_new_tokens": new_tokens},
            "optim.lr": LR,
            "trainer": {"steps": steps, "device": "cpu"},
            "run.dir": folder / "run",
            **settings,
        }
    )
    rows = measuring.read_jsonl(run / "metrics.jsonl")
    assert all(row["grad_norm"] > 0 and row["reward/tied_groups"] == 0 for row in rows)
    return found | {
        "seconds": [row["time/step"] for row in rows],
        "tokens": [row["tokens/response"] * PROMPTS * GROUP for row in rows],
        "sampling": [row["time/rollout"] for row in rows],
    }


def run_trl(model: str, folder: Path, steps: int, new_tokens: int, micro_batch: int, **settings: Any) -> Steps:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def rewards(completions: list[list[dict[str, str]]], **columns: Any) -> list[float]:
        return [reward(completion[0]["content"]) for completion in completions]

    settings = {"activation_checkpointing": False, **settings}  # On by default, and slower.
    config = GRPOConfig(
        output_dir=str(folder / "run"),
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        optim="adamw_torch_fused",
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=PROMPTS * GROUP // micro_batch,
        num_generations=GROUP,
        max_completion_length=new_tokens,
        shuffle_dataset=False,
        learning_rate=LR,
        lr_scheduler_type="constant",
        max_steps=steps,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **settings,
    )
    (clock, seconds), data = measuring.trl_clock(), Dataset.from_list(measuring.read_jsonl(folder / "rows.jsonl"))
    trainer = GRPOTrainer(model, reward_funcs=rewards, args=config, train_dataset=data, callbacks=[clock])
    trainer.train()
    rows = [row for row in trainer.state.log_history if "grad_norm" in row]
    assert all(row["grad_norm"] > 0 for row in rows)
    return {
        "seconds": seconds(),
        "tokens": [row["completions/mean_length"] * PROMPTS * GROUP for row in rows],
    }


def print_phases(steps: Steps, model: str, threads: int) -> None:
    import torch
    from step_floors import Floors, Machine
    from transformers import AutoConfig

    torch.set_num_threads(threads)
    machine = Machine.measure()
    floors, mean = Floors(AutoConfig.from_pretrained(model), machine), statistics.mean
    phases = {
        "Sampling and scoring": (mean(steps["sampling"]), mean(map(floors.sampling, steps["responses"]))),
        "Forward and backward": (
            mean(steps["forward_backward"]),
            mean(map(floors.forward_backward, steps["responses"])),
        ),
        "Optimizer": (mean(steps["optim_step"]), floors.optimizer()),
    }
    in_phases, least = map(sum, zip(*phases.values(), strict=True))
    phases |= {"The rest": (mean(steps["seconds"]) - in_phases, 0), "The step": (mean(steps["seconds"]), least)}
    print(
        f"\nOn {threads} threads, this machine multiplies matrices at {machine.flops / 1e9:.0f} GFLOP/s, reads memory "
        f"at {machine.read_bytes / 1e9:.1f} GB/s, and reads and writes it at {machine.updated_bytes / 1e9:.1f} GB/s."
    )
    print("\n| rltrain's phase | Seconds | Floor | Times the floor |\n|---|---|---|---|")
    for name, (seconds, floor) in phases.items():
        print(f"| {name} | {seconds:.2f} | {floor:.2f} | {f'{seconds / floor:.1f}' if floor else ''} |")


def main() -> None:
    parser = measuring.parser_for(__doc__, steps=4)
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS), metavar="VARIANT")
    arguments = parser.parse_args()
    if arguments.inside:
        name, folder = arguments.inside[0], Path(arguments.inside[1])
        run = run_trl if name.startswith("TRL") else run_rltrain
        steps = run(arguments.model, folder, arguments.steps + 1, arguments.new_tokens, **VARIANTS[name])
        measuring.hand_back(folder, steps)
        return

    measuring.compile_kernels()
    problems, results = measuring.read_gsm8k(arguments.data, PROMPTS * (arguments.steps + 1)), {}
    prompts = [{"prompt": [{"role": "user", "content": one["question"]}]} for one in problems]
    print(f"{measuring.COLUMNS} Tokens per response |\n|---|---|---|---|---|---|")
    for name in arguments.only:
        if result := measuring.measure(name, prompts, arguments.threads):
            results[name], length = result, statistics.mean(result.steps["tokens"]) / (PROMPTS * GROUP)
            print(f"{result.row(name)} {length:.1f} |", flush=True)
    measuring.print_ratios(results)
    if ours := results.get("rltrain"):
        print_phases(ours.steps, arguments.model, arguments.threads)
    measuring.exit_on_failures(arguments.only, results)


if __name__ == "__main__":
    main()
