"""What the tests of `rltrain.Session` share, in one process and in several."""

import runpy
from pathlib import Path

import tiny
import torch
import warm
from safetensors.torch import load_file

import rltrain
from rltrain.runs import rollout_files

EXAMPLES = Path(__file__).parents[3] / "examples/session"
PROMPTS = ["abc 1?", "abc 22?", "h"]
ADVANTAGES = [0.0, 1.0, -1.0, 0.5, 2.0, -0.5, 0.0, 1.5, -2.0, 1.0, 0.25, -1.0]
DIGITS = [{"prompt": letter * 3, "answer": digit} for letter, digit in zip("abcd", "3917", strict=True)]


def flat(groups):
    return [trajectory for group in groups for trajectory in group]


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def gradients(session, folder):
    """Of the session's first step, as AdamW's first moment records it."""
    state = load_file(session.save(folder) / "policy/optimizer.safetensors")
    return {key.removesuffix("/exp_avg"): value * 10 for key, value in state.items() if key.endswith("/exp_avg")}


def oracle_gradients(path, trajectories, advantages):
    model = tiny.load_oracle(path)
    pairs = zip(trajectories, advantages, strict=True)
    torch.cat([-torch.tensor(a) * tiny.oracle_scores(model, t)[0] for t, a in pairs]).mean().backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_grpo_example_updates_as_a_run_does(model, folder, **layout):
    """Runs the example's loop under `layout`, and then `rltrain.train` in one process on the same samples."""
    settings = {"model.path": model, "rollout.max_new_tokens": 2, "trainer.steps": 3}
    settings |= {"optim": {"lr": 1e-2, "eps": 1e-4, "schedule": "linear"}}
    rows, norms = [row | {"answer": row["answer"] * (index % 2)} for index, row in enumerate(DIGITS * 6)], []
    (folder / "rollouts").mkdir()

    class Recorded(rltrain.Session):
        def forward_backward(self, trajectories, *args, **named):
            for trajectory in trajectories:
                trajectory.reward = float(trajectory.response.strip() == rows[trajectory.row]["answer"])
            rollout_files.write(
                rollout_files.path_for(folder / "rollouts", self.step + 1), trajectories, None, 1.0, None
            )
            return super().forward_backward(trajectories, *args, **named)

        def optim_step(self):
            metrics = super().optim_step()
            assert metrics["logprob_gap"] < 1e-4
            norms.append(metrics["grad_norm"])
            return metrics

    with Recorded(settings | layout) as session:
        example("grpo")["train"](session, rows, DIGITS)
        session.export(folder / "own/model")
    with warm.off_cluster():
        run = rltrain.train(settings | {"rollout.load": folder / "rollouts", "run.dir": folder / "run"})
    torch.testing.assert_close(norms, [row["grad_norm"] for row in tiny.read_metrics(run)], rtol=1e-3, atol=0)
    start = load_file(Path(model) / "model.safetensors")
    own, expected = ({k: v - start[k] for k, v in tiny.read_weights(each).items()} for each in (folder / "own", run))
    tiny.assert_same_tensors(own, expected, 1e-3)
