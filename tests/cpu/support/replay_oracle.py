"""Numbered rows from several environments, and what a replay buffer should make of them, in plain loops."""

import random

import torch


def numbered(start, stop):
    ids = torch.arange(start, stop)
    return {"id": ids, "nested": {"pair": (ids[:, None] * torch.tensor([1.0, -1.0]), ids % 2 == 0)}}


def held(buffer, n=2000):
    """The ids that are drawn."""
    return set(rows_of(buffer.sample(n))["id"].tolist())


def rows_of(sample):
    return getattr(sample, "batch", sample)


class History:
    def __init__(self, capacity, num_envs, seed=0, device="cpu"):
        self.capacity, self.num_envs, self.device, self.random = capacity, num_envs, device, random.Random(seed)
        self.real, self.count, self.resumes = [], 0, 0

    def batch(self, steps, fillers=0.0):
        """The next rows, and which of them are real."""
        rows, chance = [], self.random.random
        for env in list(range(self.num_envs)) * steps:
            end, valid, self.count = chance(), chance() >= fillers, self.count + 1
            row = {"id": self.count, "reward": chance() if valid else float("nan"), "next_id": -self.count}
            rows.append(row | {"terminated": end < 0.1, "truncated": end > 0.9, "valid": valid})
            if valid:
                self.real.append(rows[-1] | {"stream": (env, self.resumes)})
        batch = {key: torch.tensor([row[key] for row in rows], device=self.device) for key in rows[0]}
        return batch, batch.pop("valid")

    def episodes(self, length):
        """By the id of each row that is still held: it and the rest of its episode, up to `length` rows."""
        kept, result = self.real[-self.capacity :], {}
        for i, first in enumerate(kept):
            run = result[first["id"]] = []
            for row in kept[i:]:
                if row["stream"] == first["stream"]:
                    run.append(row)
                    if row["terminated"] or row["truncated"] or len(run) == length:
                        break
        return result

    def check_n_step(self, sample, n_step, gamma):
        batch, expected = rows_of(sample), self.episodes(n_step)
        assert set(batch["id"].tolist()) == set(expected)
        keys = "id", "reward", "discount", "next_id", "terminated", "truncated"
        for first, reward, discount, *outcome in set(zip(*[batch[key].tolist() for key in keys], strict=True)):
            run = expected[first]
            assert abs(reward - sum(gamma**i * row["reward"] for i, row in enumerate(run))) < 1e-5
            assert abs(discount - (0 if run[-1]["terminated"] else gamma ** len(run))) < 1e-6
            assert outcome == [run[-1][key] for key in keys[3:]]

    def check_slices(self, sample, length):
        batch, expected = rows_of(sample), self.episodes(length)
        assert set(batch["id"][:, 0].tolist()) == set(expected)
        for ids, mask in zip(batch["id"].tolist(), batch["mask"].tolist(), strict=True):
            run = [row["id"] for row in expected[ids[0]]]
            assert ids == run + run[-1:] * (length - len(run))
            assert mask == [i < len(run) for i in range(length)]
