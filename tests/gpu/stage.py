"""Runs a scenario's recipe as a user would, by the command line: on GPUs as it is, or shrunk for a rehearsal."""

import os
import signal
import subprocess
import sys
import time
from importlib.util import find_spec

import psutil
import pyarrow.parquet
import pytest
import torch
import yaml
from checks import assert_sound
from results import Run
from scenarios import HERE, ROOT

from rltrain.config.load import load_config
from rltrain.distributed.layout import ProcessLayout
from rltrain.tools.rehearsal.full_size import check_layout
from rltrain.tools.rehearsal.models import make_model
from rltrain.tools.rehearsal.problems import DATA
from rltrain.tools.rehearsal.recipe import RehearsalRecipe
from rltrain.tools.rehearsal.shrink import shrink
from rltrain.tools.rehearsal.stand_ins import reading, stand_in_for_data, stand_in_for_models, stand_in_for_rewards

REWARDS = HERE / "rewards.py"
BRIEF = {"trainer.steps": 4, "rollout.save": True, "reward.noise": 0.1, "optim.warmup_steps": 0}
"""What a scenario changes in its recipe unless it says otherwise. The noise keeps groups from tying."""
EVAL_ROWS = 64
REHEARSAL_MINUTES = 15


class Stage:
    def __init__(self, scenario, folder, option):
        self.scenario, self.folder, self.rehearsing, self._option = scenario, folder, option.rehearse, option
        self._prepared = {name: os.path.abspath(given) for name in DATA if (given := getattr(option, name))}
        self.gaps, self._names = [], []
        self._deadline = time.monotonic() + 60 * (REHEARSAL_MINUTES if self.rehearsing else scenario.minutes)

    def need_gpus(self):
        if not self.rehearsing and (found := torch.cuda.device_count()) < self.scenario.gpus:
            wanted = f"{self.scenario.gpus} GPU{'s' * (self.scenario.gpus > 1)}"
            self._cannot_run(f"needs {wanted} and found {found}; --rehearse runs it on the CPU")

    def need_on_gpus(self, *packages):
        for package in packages:
            if not self.rehearsing:
                self._need(package)

    def on_gpus(self, what):
        """For an assertion that a rehearsal cannot make. It reports `what` instead."""
        if self.rehearsing and what not in self.gaps:
            self.gaps.append(what)
        return not self.rehearsing

    def prepare(self):
        """The train rows of the data set that @scenario names. From here on, runs read the prepared files."""
        if (name := self.scenario.prepared) not in self._prepared:
            self._prepared[name], source = str(self.folder / f"prepared-{name}"), []
            if not self.on_gpus(f"Downloading {DATA[name].hub_name}: generated problems were prepared"):
                source = ["--from", DATA[name].write_stand_in(self.folder / name)]
            command = [sys.executable, "-c", "import rltrain.cli as cli, sys; sys.exit(cli.main())", "prepare", name]
            subprocess.run([*command, "--to", self._prepared[name], *source], cwd=ROOT, check=True)
        return pyarrow.parquet.read_table(f"{self._prepared[name]}/train.parquet").to_pylist()

    def train(self, name, settings=None, *, env=None, sound=True, **how):
        """A finished run that has passed `assert_sound`. `how` is as for `configure`."""
        self.configure(name, settings, **how)
        return self.finish(name, env, sound)

    def configure(self, name, settings=None, *, in_rehearsal=None, evaluate=None, weights="real"):
        """`settings` go on top of the recipe, and `in_rehearsal` on top of its shrunk form.

        `evaluate` overrules --no-eval either way. `weights` may be `random`, in the real shape, or `tiny`: then nothing
        is downloaded.
        """
        config = self._recipe(settings or {})
        devices = ProcessLayout.of(config, on_gpus=True).devices
        assert devices <= self.scenario.gpus, f"{name} takes {devices} GPUs, more than @scenario declares"
        if evaluate is False or (evaluate is None and self._option.no_eval):
            config.eval.datasets, config.eval.every = [], 0
        for dataset in config.eval.datasets:
            dataset.limit = dataset.limit or EVAL_ROWS
        for data, folder in self._prepared.items():
            for section, sources in reading(config, DATA[data]):
                sources[0], section.subset = folder, None
        config.log.wandb, config.run.dir = self._option.wandb, str(self.folder / name)
        values = self._with_stand_ins(config, weights).model_dump(mode="json")
        final = load_config({**values, **(in_rehearsal or {} if self.rehearsing else {})})
        (self.folder / f"{name}.yaml").write_text(yaml.safe_dump(final.model_dump(mode="json"), sort_keys=False))
        self._names.append(name)

    def _recipe(self, settings):
        recipe = yaml.safe_load((ROOT / self.scenario.recipe).read_text())
        # Under `auto`, a machine without vLLM would pass with the torch engine.
        values = {**recipe, **BRIEF, "seed": self._option.seed, "rollout.engine": "vllm", **settings}
        if values["rollout.engine"] == "vllm":
            self._need("vllm")
        if values.get("trainer.backend", recipe.get("trainer", {}).get("backend")) == "megatron":
            self._need("megatron")
        return load_config(values)

    def _with_stand_ins(self, config, weights):
        draft = RehearsalRecipe(config, self.gaps)
        if self.rehearsing or weights != "real":
            stand_in_for_data(draft, self.folder, offline=True)
            stand_in_for_models(draft, self.folder, offline=True)
        if self.rehearsing:
            stand_in_for_rewards(draft, self.folder, offline=True)
            check_layout(config)
            shrink(draft, self.folder)
        elif weights != "real":
            made, length = self.folder / weights / "model", max(2, config.rollout.max_new_tokens // 2)
            if not made.exists():
                make_model(config.model.path, made, weights == "tiny", config.seed, length)
            config.model.path = str(made)
        return config

    def finish(self, name, env=None, sound=True):
        """Starts the run, or resumes it."""
        if status := self._execute(name, env, until=lambda: False):
            pytest.fail(f"The run {name} ended with status {status}. Its log ends:\n{self._tail(name)}", pytrace=False)
        run = Run(self.folder / name)
        on_cpu = self.rehearsing or run.config.trainer.device == "cpu"
        assert run.device == ("cpu" if on_cpu else "cuda")
        if sound:
            assert_sound(run)
        return run

    def kill_during(self, name, step):
        """SIGKILL, to the driver alone, once `step` has ended and some checkpoint is complete."""
        run = Run(self.folder / name)
        status = self._execute(name, None, until=lambda: run.has_ended(step) and run.checkpoint_steps, options=["-P"])
        assert status == -signal.SIGKILL, f"it ended by itself, with status {status}:\n{self._tail(name)}"

    def _execute(self, name, env, until, options=()):
        """Python's `options` keep the driver from a rehearsal's fork server, which would clear up after it."""
        label = "-".join(filter(None, [self._option.run_name, self.scenario.name, name]))
        variables = {**os.environ, "PYTHONUNBUFFERED": "1", "WANDB_NAME": label, **(env or {})}
        command = [sys.executable, *options, "-m", "rltrain.main_ppo", str(self.folder / f"{name}.yaml")]
        with (self.folder / f"{name}.log").open("ab") as log:
            process = subprocess.Popen(command, cwd=ROOT, env=variables, stdout=log, stderr=subprocess.STDOUT)
        family = []
        try:
            while process.poll() is None and not until():
                if time.monotonic() > self._deadline:
                    pytest.fail(f"The run {name} passed the deadline. Its log ends:\n{self._tail(name)}", pytrace=False)
                time.sleep(0.02)
        finally:
            if process.poll() is None:
                family = psutil.Process(process.pid).children(recursive=True)
                process.kill()
            process.wait()
            left = _end(family)
        assert not left, f"a killed run left these behind: {left}"
        return process.returncode

    def _tail(self, name):
        return "\n".join((self.folder / f"{name}.log").read_text(errors="replace").splitlines()[-30:])

    def describe_runs(self):
        lines = [f"{name}: {self.folder / name}.log\n{Run(self.folder / name).table()}" for name in self._names]
        return "\n\n".join([*lines, f"To repeat one: rltrain train {self.folder}/NAME.yaml run.dir=NEW_FOLDER"])

    def _need(self, package):
        if not find_spec(package):
            self._cannot_run(f"needs the package {package}; docs/install.md says how to get it")

    def _cannot_run(self, reason):
        if self._option.require_gpus:
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)


def _end(processes):
    """Waits for them to notice that their driver has gone. Returns the names of those that had to be killed."""
    deadline = time.monotonic() + 60
    while (left := [process for process in processes if _lives(process)]) and time.monotonic() < deadline:
        time.sleep(0.1)
    names = [process.name() for process in left]
    for process in left:
        process.kill()
    return names


def _lives(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
