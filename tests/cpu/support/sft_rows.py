"""Conversations for the tiny tokenizer, and transformers' own loss on them."""

import random

import tiny
import torch


def conversations(count, seed=0, turns=(1, 2)):
    """Of ragged lengths. Some begin alike, and some have a system message."""
    draw = random.Random(seed)

    def message(role, letters):
        return {"role": role, "content": "".join(draw.choices(letters, k=draw.randint(1, 7)))}

    rows = []
    for number in range(count):
        messages = [{"role": "system", "content": "gh"}] * (number % 2)
        for _ in range(draw.choice(turns)):
            messages += [message("user", "abcd"), message("assistant", "0123")]
        rows.append({"messages": messages})
    return rows


def summed_loss(model, rows):
    """The sum of -log p over the assistant's characters and end tokens, and how many those are."""
    total, count = 0, 0
    for row in rows:
        tokens, trained = ["<s>"], [False]
        for message in row["messages"]:
            tokens += [f"<{message['role']}>", *message["content"], "<end>"]
            trained += [False] + [message["role"] == "assistant"] * (len(message["content"]) + 1)
        ids = torch.tensor([[tiny.TOKENS.index(token) for token in tokens]])
        total += model(ids, labels=ids.masked_fill(~torch.tensor([trained]), -100)).loss * sum(trained)
        count += sum(trained)
    return total, count


def mean_loss(model, rows):
    with torch.no_grad():
        total, count = summed_loss(model, rows)
    return float(total) / count
