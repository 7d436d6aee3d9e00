"""Conversations with an engine whose responses are scripted."""

import asyncio
from importlib.metadata import distribution
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rltrain.config.schema.data import ChatConfig
from rltrain.models.chat import Chat
from rltrain.rollout.policy import EpisodePolicy, Limits
from rltrain.types import Completion, Sampling, StopReason

ENDS = {"qwen3": "<|im_end|>", "qwen2_5": "<|im_end|>", "llama3_1": "<|eot_id|>", "smollm2": "<|im_end|>"}
ODD_ENDS = {"gemma": "<end_of_turn>", "gemma4": "<turn|>", "gptoss": "<|end|>", "phi4_mini": "<|end|>"}
MARKS = ["<|im_start|>", "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"]
ADD = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}
QUESTION = [{"role": "user", "content": "What is it?"}]


def tokenizer_for(name):
    """Bytes and every pair of a, b and c, under the model's real template."""
    pairs = [(x, y) for x in "abc" for y in "abc"]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, pairs)]
    inner = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, pairs))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    end = (ENDS | ODD_ENDS).get(name, "<|im_end|>")
    inner.add_special_tokens([end, "<|eom_id|>", *MARKS])
    inner.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    template = Path(distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")).read_text(encoding="utf-8")
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, chat_template=template, eos_token=end, bos_token="<|begin_of_text|>"
    )


class Scripted:
    """An engine that spells its answers a character at a time, as no tokenizer would."""

    def __init__(self, tokenizer, *answers):
        self.tokenizer, self.answers, self.requests, self.sampled = tokenizer, list(answers), [], []

    async def generate(self, request):
        self.requests.append(request)
        ids = [i for piece in self.answers.pop(0) for i in self.tokenizer.encode(piece, add_special_tokens=False)]
        self.sampled += ids
        await asyncio.sleep(0)
        return Completion(ids, [-0.5] * len(ids), [0] * len(ids), StopReason.STOP)


def converse(name, answers, agent, limits=Limits(8), **chat):  # noqa: B008
    tokenizer = tokenizer_for(name)
    engine, stop_ids = Scripted(tokenizer, *answers), frozenset(tokenizer.encode(f"{tokenizer.eos_token}<|eom_id|>"))

    async def play():
        policy = EpisodePolicy(engine, Chat(tokenizer, ChatConfig(**chat), stop_ids), Sampling(200), limits, 0, 0)
        await agent(policy)
        return policy

    policy = asyncio.run(play())
    segments = policy.context.segments
    assert sorted(s.token_ids[i] for s in segments for i in s.sampled_positions) == sorted(engine.sampled)
    return segments, engine, tokenizer


THOUGHT = ["<think>", *"\nab\n", "</think>", *"\n\n"]
CALLS = {
    "qwen3": [*THOUGHT, "<tool_call>", *'{"arguments":{"a":1},"name":"add"}', "</tool_call>", "<|im_end|>"],
    "qwen2_5": ["<tool_call>", *'\n{"name":"add",  "arguments":{"a":1}}\n', "</tool_call>", "\n", "<|im_end|>"],
    "smollm2": ["<tool_call>", *'{"name":"add","arguments":{"a":1}}', "</tool_call>", "<|im_end|>"],
    "llama3_1": ["<|python_tag|>", *'{"name":"add","parameters":{"a":1}} ', "<|eom_id|>"],
}
