"""Tokenizers under real chat templates, and models that say a given text."""

import re
from importlib.metadata import distribution
from pathlib import Path

import pyarrow.parquet as pq
import tiny
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

_MARKS = r"<\|[^<>|\s]+\|>|<\|\w+>|<\w+\|>|<\w+_of_\w+>|</?(?:think|tool_call|tool_response)>|\[/?[A-Z_]{4,}\]"


def real_template(name):
    return Path(distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")).read_text(encoding="utf-8")


def tokenizer_for(template, special=(), ordinary=()):
    """Bytes, and a special token for each mark in the template. It ends texts with one that few templates write."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    inner.add_special_tokens(sorted({"<bos>", "<eos>", *re.findall(_MARKS, template or ""), *special} - {*ordinary}))
    inner.add_tokens(list(ordinary))
    return PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template, bos_token="<bos>", eos_token="<eos>")


def make_speaker(folder, tokenizer, *said):
    """Each token of `said` is followed by the next, and any other by the first. So none may occur twice."""
    size = len(tokenizer)
    shape = {"vocab_size": size, "hidden_size": 320, "num_hidden_layers": 1, "max_position_embeddings": 8192}
    model = tiny.load_oracle(tiny.make_model(folder, **shape, bos_token_id=None, eos_token_id=tokenizer.eos_token_id))
    ids = tokenizer.encode("".join(said), add_special_tokens=False)
    assert len(set(ids)) == len(ids)
    following = dict(zip(ids, [*ids[1:], ids[0]], strict=True))
    with torch.no_grad():
        for weight in model.parameters():
            weight.fill_(weight.ndim == 1)
        for token in range(size):
            model.model.embed_tokens.weight[token, token] = 1
            model.lm_head.weight[following.get(token, ids[0]), token] = 3
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def as_text(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)


def templated(tokenizer, messages, **arguments):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, **arguments)["input_ids"]


def saved_segments(folder):
    """The first step's, by row: all token ids, and which were sampled."""
    rows = sorted(pq.read_table(folder / "rollouts/step_1.parquet").to_pylist(), key=lambda row: row["row"])
    return [(row["token_ids"], row["loss_mask"]) for row in rows]


def saved_prompts(folder):
    return [ids[: mask.index(True)] for ids, mask in saved_segments(folder)]
