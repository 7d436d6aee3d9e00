"""The parts of a control policy, against `torch.distributions`, `torch.optim` and NumPy."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from env_contract import stack
from gymnasium import spaces
from torch import distributions

from rlgym.trees import map_leaves
from rltrain import InputError
from rltrain.config.control.sections import ControlModelConfig, ControlOptimConfig
from rltrain.control.networks import Encoder, frozen, mlp
from rltrain.control.normalization import RunningMeanStd
from rltrain.control.optimizer import Optimizer
from rltrain.control.policy import StochasticPolicy

VECTOR = spaces.Box(-5, 5, (3,))
COMPOSITE = spaces.Dict(
    kind=spaces.Discrete(3, start=-1),
    rest=spaces.Tuple([spaces.Box(-1, 1, (2, 2)), spaces.MultiBinary(3), spaces.MultiDiscrete([2, 4], start=[5, 0])]),
)


def model(**changes):
    return ControlModelConfig(
        **{"hidden": [8], "activation": "tanh", "normalize_observations": True, "heads": {}} | changes
    )


def make(action, observation=VECTOR, **changes):
    """With weights far from their start, where every choice is about as likely as any."""
    torch.manual_seed(0)
    policy = StochasticPolicy(observation, action, model(**changes)).requires_grad_(False)
    for weight in policy.parameters():
        weight.normal_(0, 0.4)
    return policy


def draw(space, count):
    space.seed(0)
    return map_leaves(torch.from_numpy, stack([space.sample() for _ in range(count)]))


def sample(policy, observation, count):
    return policy.sampler(1, count)(observation)


def score(policy, observation, choices):
    return policy.score(policy.encoder(observation), policy.masks(observation), choices)


def outputs(policy, observation):
    return [head(policy.trunk(policy.encoder(observation))) for head in policy.heads]


def test_each_head_sums_its_own_dimensions():
    """C3."""
    policy, seen, action = make(COMPOSITE), draw(VECTOR, 4), draw(COMPOSITE, 4)
    kind, box, bits, parts = outputs(policy, seen)
    kind, first, second = (distributions.Categorical(logits=x) for x in (kind, parts[:, :2], parts[:, 2:]))
    box = distributions.Independent(distributions.Normal(box, policy.distributions[1].log_std.exp()), 1)
    bits = distributions.Independent(distributions.Bernoulli(logits=bits), 1)
    rest = action["rest"]
    logprobs = [
        kind.log_prob(action["kind"] + 1),
        box.log_prob(rest[0].flatten(1)),
        bits.log_prob(rest[1].float()),
        first.log_prob(rest[2][:, 0] - 5) + second.log_prob(rest[2][:, 1]),
    ]
    entropies = [kind.entropy(), box.entropy(), bits.entropy(), first.entropy() + second.entropy()]
    scores = score(policy, seen, policy.from_env(action))
    assert policy.names == ["kind", "rest.0", "rest.1", "rest.2"]
    torch.testing.assert_close(tuple(scores), (torch.stack(logprobs, 1), torch.stack(entropies, 1)))
    torch.testing.assert_close(policy.log_prob(seen, action), sum(logprobs))


def test_samples_come_as_often_as_their_log_probs_say():
    action = spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3])])
    policy = make(action, heads={"1": {"after": "0"}, "0": {"after": "2"}})
    seen = draw(VECTOR, 1).expand(40_000, 3)
    choices = sample(policy, seen, len(seen))
    _, which, counts = torch.cat(list(choices.values()), 1).unique(dim=0, return_inverse=True, return_counts=True)
    expected = score(policy, seen, choices).logprobs.sum(1).exp() * len(seen)
    assert len(counts) > 50 and ((counts[which] - expected).abs() < 4.5 * expected.sqrt() + 2).all()

    policy = make(spaces.Box(-np.inf, np.inf, (2,)))
    deviation, mean = torch.std_mean(sample(policy, seen, len(seen))["action"], 0)
    expected = policy.distributions[0].log_std.exp(), policy(seen[:1])[0]
    torch.testing.assert_close((deviation, mean), expected, atol=0.03, rtol=0)


@pytest.mark.parametrize(
    "action",
    [
        COMPOSITE,
        spaces.Discrete(1, start=7),
        spaces.MultiDiscrete([[2, 3], [4, 2]], np.int32),
        spaces.MultiBinary([2, 2]),
        spaces.Box(np.array([0.1, -np.inf, 3, 2]), np.array([0.3, -7, np.inf, 2]), dtype=np.float64),
        spaces.Box(0.1, 0.3, ()),
        spaces.Box(0, 255, (2,), np.uint8),
    ],
    ids=str,
)
def test_actions_are_in_their_space(action):
    policy, seen = make(action), draw(VECTOR, 50)
    for batch in (policy(seen), policy.to_env(sample(policy, seen, 50))):
        assert all(map_leaves(lambda leaf, i=i: leaf[i].numpy(), batch) in action for i in range(50))
        torch.testing.assert_close(policy.to_env(policy.from_env(batch)), batch)


def test_a_box_starts_in_the_middle_and_explores_its_whole_range():
    policy, seen = StochasticPolicy(VECTOR, spaces.Box(100, 300, (1,)), model()), draw(VECTOR, 200)
    with torch.no_grad():
        choices = sample(policy, seen, 200)
        assert (policy(seen) - 200).abs().max() < 5 and choices["action"].abs().max() > 1
    assert policy.to_env(choices).aminmax() == (100, 300)


def test_a_mask_removes_choices_from_samples_modes_log_probs_and_entropy():
    masks = spaces.Dict(kind=spaces.MultiBinary(3), rest=spaces.Dict({"2": spaces.MultiBinary(6)}))
    policy = make(COMPOSITE, spaces.Dict(state=VECTOR, action_mask=masks))
    kind, parts = torch.tensor([[1, 0, 1]] * 300), torch.tensor([[0, 1, 1, 0, 0, 0]] * 300)
    seen = {"state": draw(VECTOR, 300), "action_mask": {"kind": kind, "rest": {"2": parts}}}
    choices = sample(policy, seen, 300)
    for action in (policy(seen), policy.to_env(choices)):
        assert 0 not in action["kind"] and action["rest"][2].unique(dim=0).tolist() == [[6, 0]]
    left, (logprobs, entropies) = outputs(policy, seen)[0][:, [0, 2]], score(policy, seen, choices)
    torch.testing.assert_close(logprobs[:, :1], left.log_softmax(1).gather(1, choices["kind"] // 2))
    torch.testing.assert_close(entropies[:, 0], distributions.Categorical(logits=left).entropy())
    assert not logprobs[:, 3].any() and not entropies[:, 3].any()

    parts[7, 2] = 0
    assert policy.stuck(policy.masks(seen), choices)["rest.2"].nonzero().tolist() == [[7]]
    policy.requires_grad_(True)
    sum(part.sum() for part in score(policy, seen, choices)).backward()
    assert all(weight.grad.isfinite().all() for weight in policy.parameters())


def test_a_head_sees_only_those_that_it_comes_after():
    policy, seen = make(COMPOSITE, heads={"kind": {"after": "rest.1"}}), draw(VECTOR, 5)
    choices = sample(policy, seen, 5)
    before = score(policy, seen, choices).entropies
    after = score(policy, seen, choices | {"rest.1": 1 - choices["rest.1"]}).entropies
    assert [name for name, differs in zip(policy.names, (before != after).any(0), strict=True) if differs] == ["kind"]


def test_a_head_that_is_switched_off_counts_for_nothing():
    action = spaces.Dict(a=spaces.Discrete(2, start=3), b=spaces.Discrete(2), c=VECTOR, d=spaces.Discrete(2))
    observation = spaces.Dict(state=VECTOR, action_mask=spaces.Dict(b=spaces.MultiBinary(2)))
    policy = make(action, observation, heads={"b": {"when": {"a": 4}}, "c": {"when": {"b": 1}}, "d": {"after": "c"}})
    seen = {"state": draw(VECTOR, 1).expand(4, 3), "action_mask": {"b": torch.ones(4, 2)}}
    a, b = torch.tensor([3, 3, 4, 4]), torch.tensor([0, 1, 0, 1])
    choices = policy.from_env({"a": a, "b": b, "c": draw(VECTOR, 4), "d": b * 0})
    on = torch.tensor([[1, 0, 0, 1], [1, 0, 0, 1], [1, 1, 0, 1], [1, 1, 1, 1]]).bool()
    logprobs, entropies = score(policy, seen, choices)
    assert all(torch.equal(on, found) for found in (policy.heads_on(choices), logprobs != 0, entropies != 0))
    assert logprobs[0, 3] == logprobs[1, 3] == logprobs[2, 3] != logprobs[3, 3]
    assert policy.stuck({"b": torch.zeros(4, 2).bool()}, choices)["b"].tolist() == [False, False, True, True]


def masked(mask):
    return spaces.Dict(state=VECTOR, action_mask=mask)


@pytest.mark.parametrize(
    ("observation", "action", "heads", "message"),
    [
        (VECTOR, COMPOSITE, {"knd": {}}, "model.heads: the action has no head 'knd'. It has: kind, rest.0"),
        (VECTOR, COMPOSITE, {"kind": {"after": "rest"}}, "model.heads.kind.after: the action has no head 'rest'"),
        (VECTOR, COMPOSITE, {"kind": {"after": "rest.0"}, "rest.0": {"when": {"kind": 0}}}, "is a cycle"),
        (VECTOR, COMPOSITE, {"kind": {"when": {"rest.0": 0}}}, "rest.0 is a Box. Only a Discrete"),
        (VECTOR, COMPOSITE, {"rest.0": {"when": {"kind": 2}}}, "its choices, from -1 to 1"),
        (VECTOR, spaces.Dict(say=spaces.Text(4)), {}, "head 'say' is a Text"),
        (spaces.Dict(goal=spaces.Text(4)), VECTOR, {}, "observation.goal is a Text"),
        (spaces.Dict(action_mask=spaces.MultiBinary(2)), spaces.Discrete(2), {}, "nothing to act on"),
        (masked(spaces.MultiBinary(3)), COMPOSITE, {}, "a dict by head. Heads that can have one: kind, rest.2"),
        (masked(spaces.MultiBinary(3)), spaces.Discrete(4), {}, "has 3 entries, for 4 choices"),
    ],
)
def test_what_a_policy_cannot_do_is_named(observation, action, heads, message):
    with pytest.raises(InputError, match=message):
        make(action, observation, heads=heads)


def test_vectors_are_standardised_and_choices_are_one_hot():
    space = spaces.Tuple(
        [VECTOR, spaces.Discrete(2, start=4), spaces.MultiDiscrete([2, 3]), spaces.Box(0, 1, (2,), np.int8)]
    )
    encoder, batch = Encoder(space, model()), draw(space, 30)
    for rows in (slice(1), slice(1, 1), slice(1, 12), slice(12, 30)):
        encoder.observe(map_leaves(lambda leaf, rows=rows: leaf[rows], batch))
    vectors, choice, parts, bits = (leaf.numpy() for leaf in batch)
    one_hot = [np.eye(2)[choice - 4], np.eye(2)[parts[:, 0]], np.eye(3)[parts[:, 1]]]
    expected = np.hstack([(vectors - vectors.mean(0)) / vectors.std(0), *one_hot, bits])
    assert encoder.width == 12
    np.testing.assert_allclose(encoder(batch), expected, atol=1e-5)
    raw = Encoder(VECTOR, model(normalize_observations=False))
    raw.observe(batch[0])
    assert torch.equal(raw(batch[0]), batch[0])


def test_returns_that_hardly_vary_are_neither_blown_up_nor_made_equal():
    moments, returns = RunningMeanStd(), torch.tensor([1000.0, 1000.5])
    moments.observe(returns)
    low, high = moments.rescale(returns)
    assert 9 < low < high < 11


def picture(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize("side", [5, 7, 20, 40])
def test_a_picture_means_the_same_in_every_layout(side):
    def encode(pictures):
        torch.manual_seed(0)
        encoder = Encoder(picture(*pictures.shape[1:]), model())
        assert len(encoder.pictures) == 1
        return encoder(pictures)

    frames = draw(picture(2, 2, side, side + 3), 2)
    first = encode(frames.flatten(1, 2))
    assert 0 < first.abs().max() < 20 and not torch.equal(first[0], first[1])
    for other in (frames, frames.movedim(2, -1), frames.flatten(1, 2).movedim(1, -1)):
        torch.testing.assert_close(encode(other), first)
    torch.testing.assert_close(encode(frames[:, 0, 0]), encode(frames[:, 0, :1]))


@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_frozen_layers_compute_the_same(activation):
    layers, batch = mlp(3, 2, model(hidden=[5, 4], activation=activation)), draw(VECTOR, 6)
    torch.testing.assert_close(frozen(layers)(batch), layers(batch))


@pytest.mark.parametrize("limit", [None, 0.5, 1000.0])
def test_the_optimizer_is_adamw_with_a_clipped_gradient(limit):
    torch.manual_seed(0)
    ours, batch = mlp(3, 2, model()), draw(VECTOR, 6)
    theirs, start = deepcopy(ours), deepcopy(ours)
    settings = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.1, "weight_decay": 0.2}
    optimizer = Optimizer(ours.parameters(), ControlOptimConfig(**settings, max_grad_norm=limit))
    reference = torch.optim.AdamW(theirs.parameters(), **settings)
    for lr in (0.1, 0.05, 0.2):
        optimizer.lr = reference.param_groups[0]["lr"] = lr
        reference.zero_grad()
        theirs(batch).square().sum().backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), limit or torch.inf)
        reference.step()
        torch.testing.assert_close(optimizer.step(ours(batch).square().sum()), norm)
    assert not torch.equal(ours[0].weight, start[0].weight) and ours[0].weight.grad is None
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
