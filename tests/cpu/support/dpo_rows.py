"""Preference pairs for the tiny tokenizer, and their log-probs by transformers alone."""

import random

import tiny
import torch


def preference_rows(count, seed=0):
    """Of ragged lengths. Some prompts have an earlier turn, and some responses begin alike."""
    draw = random.Random(seed)

    def message(role, letters, opening=""):
        return {"role": role, "content": opening + "".join(draw.choices(letters, k=draw.randint(1, 7)))}

    rows = []
    for number in range(count):
        earlier = [message("user", "abcd"), message("assistant", "efgh")] * (number % 3 == 0)
        opening = "#." * (number % 2)
        chosen, rejected = ([message("assistant", letters, opening)] for letters in ("0123", "6789"))
        rows.append({"prompt": [*earlier, message("user", "abcd")], "chosen": chosen, "rejected": rejected})
    return rows


def oracle_logprobs(model, rows):
    """[pairs, 2], each from a forward pass of its own."""

    def logprob(prompt, response):
        given = ["<s>", *(t for m in prompt for t in (f"<{m['role']}>", *m["content"], "<end>")), "<assistant>"]
        ids = torch.tensor([tiny.TOKENS.index(token) for token in [*given, *response[0]["content"], "<end>"]])
        return model(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])[len(given) - 1 :].sum()

    return torch.stack([logprob(row["prompt"], row[side]) for row in rows for side in ("chosen", "rejected")]).view(
        -1, 2
    )


@torch.no_grad()
def oracle_metrics(model, reference, rows, beta=0.1):
    chosen, rejected = beta * (oracle_logprobs(model, rows) - oracle_logprobs(reference, rows)).T
    per_pair = {
        "loss": -(chosen - rejected).sigmoid().log(),
        "accuracy": chosen > rejected,
        "margin": chosen - rejected,
    }
    per_pair |= {"chosen_reward": chosen, "rejected_reward": rejected}
    return {name: float(values.float().mean()) for name, values in per_pair.items()}
