"""Routing replay on transformers' own models, with their routers written out."""

from dataclasses import replace

import numpy as np
import tiny
import torch


def save(model, folder):
    model.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return str(folder)


def routers(model):
    return [layer.mlp.gate for layer in model.model.layers if hasattr(layer.mlp, "gate")]


def biased(path, folder):
    """A copy in which the routers that have a bias have one that matters."""
    model = tiny.load_oracle(path)
    for router in routers(model):
        if hasattr(router, "e_score_correction_bias"):
            router.e_score_correction_bias.normal_(0, 0.1, generator=torch.Generator().manual_seed(0))
    return save(model, folder)


@torch.no_grad()
def own_experts(model, token_ids):
    chosen = []
    hooks = [router.register_forward_hook(lambda _, x, y: chosen.append(y[2])) for router in routers(model)]
    model(torch.tensor(token_ids)[None])
    for hook in hooks:
        hook.remove()
    return torch.stack(chosen, 1).numpy()


def gate_weights(config, logits, chosen):
    weights = (logits.sigmoid() if config.model_type == "deepseek_v3" else logits.softmax(-1)).gather(1, chosen)
    if getattr(config, "norm_topk_prob", True):
        weights = weights / weights.sum(1, keepdim=True)
    return weights * getattr(config, "routed_scaling_factor", 1)


def replayed_scores(model, trajectory):
    scores = []
    for segment in trajectory.segments:

        def force(router, _, output, segment=segment):
            recorded = torch.tensor(segment.experts[:, routers(model).index(router)]).long()
            chosen = recorded.where(recorded >= 0, output[2])
            return output[0], gate_weights(model.config, output[0], chosen), chosen

        hooks = [router.register_forward_hook(force) for router in routers(model) if segment.experts is not None]
        scores.append(tiny.oracle_scores(model, replace(trajectory, segments=[segment]))[0])
        for hook in hooks:
            hook.remove()
    return torch.cat(scores)


def routed_trajectories(routing, seed=0, gaps=True):
    """Random experts, the same for a token in the same place, but for a few: equal tokens that a tree cannot share."""
    trajectories, draw = tiny.make_trajectories(seed, agents=True), np.random.default_rng(seed)
    table = draw.random((64, len(tiny.TOKENS) + 1, routing.layers, routing.experts)).argsort()[..., : routing.top_k]
    for segment in (segment for trajectory in trajectories for segment in trajectory.segments):
        count = len(segment.token_ids)
        segment.experts = table[range(count), np.where(draw.random(count) < 0.1, -1, segment.token_ids)].astype("int16")
        segment.experts[draw.random(count) < 0.1] = segment.experts[-1] = -1
    if gaps:
        trajectories[1].segments[0].experts = None
    return trajectories
