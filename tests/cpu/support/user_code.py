"""What a user would write: rewards, good and bad, an environment, an advantage and a loss."""

import asyncio
import multiprocessing
import os
import random
import subprocess
import sys
import time

import rlgym


def digits(response):
    return sum(character.isdigit() for character in response) / 4


def sevens(response):
    return response.count("7")


def noisy(response):
    return {"score": digits(response) + random.random(), "length": len(response), "note": "not a number"}


def first_character(response, answer):
    return float(response[:1] == answer)


def constant(response, value=1.0):
    return value


def by_row(level):
    return level


def ties_after_row_two(response, level):
    return 0 if level > 2 else digits(response)


def verl_style(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": float(solution_str == ground_truth), "index": extra_info["index"], "source": len(data_source)}


def everything(**given):
    return float({"response", "answer", "solution_str", "ground_truth", "level", "bonus"} <= set(given))


LOOPS = set()


async def waits(response, /):
    LOOPS.add(asyncio.get_running_loop())
    return len(response) * len(LOOPS)


def uses_a_pool(response):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply_async(forever)
        time.sleep(0.1)
    return 1


def obeys(response):
    """Runs the response, so that a test can make the reward misbehave in any way."""
    return eval(response, {"os": os, "sys": sys, "subprocess": subprocess, "forever": forever})


def forever():
    while True:
        pass


def fails_from_row(response, level, first, flag=""):
    if level >= first and not os.path.exists(flag):
        raise KeyError("no such thing")
    return digits(response)


def hangs_on_row_zero(response, level):
    return forever() if level == 0 else digits(response)


def held_back(response, level, folder):
    while os.path.exists(f"{folder}/hold_{level}"):
        time.sleep(0.05)
    return digits(response)


def odd_arguments(text, answr):
    return 0


class Echo(rlgym.TextEnv):
    def __init__(self, worth=1.0):
        self.worth = worth

    def tasks(self, split):
        return [{"prompt": letter, "answer": letter} for letter in "abcd"]

    def prompt(self, task):
        return [{"role": "user", "content": task.answer + "?"}]

    def score(self, response, task):
        return self.worth * (task.answer in response)


def centred(rewards, mask, groups):
    return rewards.sum(1) - rewards.sum(1).mean()


def random_advantage(rewards, mask, groups):
    return rewards.new_empty(len(groups)).normal_()


def misshapen(rewards, mask, groups):
    return rewards.sum()


def reinforce(logprobs, old_logprobs, advantages, mask):
    return -advantages * logprobs


def infinite(logprobs, old_logprobs, advantages, mask):
    return logprobs / 0


class Total:
    """A backend's loss: the sum of the scores, times `weight`."""

    needs_entropy = False

    def __init__(self, weight=1.0):
        self.weight = weight

    def take(self, rows):
        return self

    def __call__(self, outputs):
        return outputs.scores.sum() * self.weight, {}
