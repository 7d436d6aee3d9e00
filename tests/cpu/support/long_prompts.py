"""Groups whose prompts are long enough to be held across micro-batches."""

import numpy as np
import tiny

from rltrain.types import Segment, StopReason, Trajectory

BUDGET = 16


def make_groups(seed=0, prompts=(70, 45, 5), size=4, agents=True):
    """`prompts` are lengths or tokens. A group's responses begin alike, so its prefix has sampled tokens.

    With `agents`, some trajectories have a second segment, which either continues all but the end of the prompt, or
    shares only its first token. The second group has none of the former, which would shorten its prefix.
    """
    draw, trajectories = np.random.default_rng(seed), []

    def tokens(count):
        return draw.integers(2, len(tiny.TOKENS), count).tolist()

    def turn(prompt, response):
        return Segment.from_turn(prompt, response, [-1.0] * len(response), [0] * len(response))

    for group, prompt in enumerate(prompts):
        prompt, opening = tokens(prompt) if isinstance(prompt, int) else prompt, tokens(2)
        for member in range(size):
            segments = [turn(prompt, [*opening, 2 + member, *tokens(draw.integers(5, 12))])]
            if agents and member == 1 and group != 1:
                segments.append(turn([*prompt[:-2], 1, *tokens(3)], tokens(3)))
            if agents and member == 2:
                segments.append(turn([prompt[0], 1, *tokens(2)], tokens(2)))
            trajectories.append(Trajectory(segments, draw.random(), StopReason.STOP, group, row=group))
    return trajectories


def distinct_prefixes(trajectories):
    """The fewest tokens that a model can read to score them."""
    contexts = [tuple(segment.context.tolist()) for trajectory in trajectories for segment in trajectory.segments]
    return len({context[: end + 1] for context in contexts for end in range(len(context))})


def count_tokens(model):
    """A list that gets the number of tokens in each of the model's forward passes from now on."""
    counts = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: counts.append(inputs[0].numel()))
    return counts
