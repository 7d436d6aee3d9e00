"""Starts the engines of a run that only samples, and gives them to the evaluator once."""

from contextlib import ExitStack, closing
from pathlib import Path

from rltrain.config.schema import Config
from rltrain.distributed.deployment import Deployment
from rltrain.launch.inputs import Inputs
from rltrain.launch.prompts import Prompts
from rltrain.launch.runners import EpisodeRunners
from rltrain.rewards.scoring import Rewards
from rltrain.rollout.agent import Agent
from rltrain.runs.answers import EvalResponse
from rltrain.runs.endings import explaining_memory
from rltrain.session import Session
from rltrain.session_setup import SessionSetup
from rltrain.types import Metrics


def score(
    config: Config, inputs: Inputs, rewards: Rewards, scratch: Path, stack: ExitStack
) -> tuple[Metrics, list[EvalResponse]]:
    """`stack` ends the threads and processes that it starts."""
    deployment, prompts = Deployment(config, stack), Prompts(config, inputs)
    # Before the engines, so that it outlasts the episodes that are still running when they end.
    agent = stack.enter_context(closing(Agent(inputs.episodes, config.agent)))
    setup = SessionSetup(config, deployment, prompts.model, prompts.chat, prompts.max_length, dict, scratch)
    session = Session(setup)
    evaluator = EpisodeRunners(config, prompts, agent, rewards).evaluator(session.parts)
    assert evaluator
    with explaining_memory(setup.memory_advice):
        return evaluator.evaluate(0, session.weight_sync.mend)
