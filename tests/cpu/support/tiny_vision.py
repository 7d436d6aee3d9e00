"""Tiny vision-language models built on the spot, pictures for them, and an oracle that uses transformers alone."""

from io import BytesIO

import tiny
import tiny_hybrids
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

FAMILIES = ["qwen3_vl", "idefics3"]
TILE = 16
"""Pixels along a side: of a SmolVLM tile, which has 4 tokens, and of 2 of Qwen3-VL's tokens."""
_QWEN = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
_SMOL = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"]
_SMOL += [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
_TEXT = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "intermediate_size": 64,
    "max_position_embeddings": 4096,
    "bos_token_id": 0,
    "eos_token_id": tiny.END,
    "pad_token_id": None,
    "initializer_range": 0.1,
}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 4, "initializer_range": 0.1}


def template(family):
    """Like `tiny.TEMPLATE`, for content that is text or a list of parts."""
    image = "".join(_QWEN[:3]) if family == "qwen3_vl" else "<image>"
    return (
        "<s>{% for m in messages %}<{{ m.role }}>{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{% if part.type == 'image' %}" + image + "{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}{% endif %}<end>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
    )


def make_tokenizer(family):
    """`tiny.TOKENS` with the same ids, and then the family's own."""
    own = _QWEN if family == "qwen3_vl" else _SMOL
    tokenizer = Tokenizer(models.WordLevel({token: i for i, token in enumerate(tiny.TOKENS + own)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(tiny.TOKENS[:6] + own)
    special = {"bos_token": "<s>", "eos_token": "<end>", "pad_token": "<end>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)


def make_model(folder, family="qwen3_vl", chat_template=None):
    """As in SmolVLM's own files, only the processor has the chat template. "smolvlm" is a family too."""
    torch.manual_seed(0)
    tokenizer = make_tokenizer(family)
    text = {**_TEXT, "vocab_size": len(tokenizer)}
    build = _qwen if family == "qwen3_vl" else _smol
    config, processor = build(family, text, tokenizer, chat_template or template(family))
    model = AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def make_text_only(folder, family, **changes):
    """A multimodal model that a run shows no pictures: "qwen3_5", "gemma3", "gemma4" or "mistral3"."""
    torch.manual_seed(0)
    tokenizer = make_tokenizer("qwen3_vl")
    text = {**_TEXT, "vocab_size": len(tokenizer), **changes}
    tower = {**_TOWER, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": TILE}
    if family == "gemma3":
        config = AutoConfig.for_model(family, text_config=text, vision_config=tower, mm_tokens_per_image=4)
    elif family == "gemma4":
        tower |= {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}
        config = AutoConfig.for_model(family, text_config=text | tiny.GEMMA4 | {"pad_token_id": 5}, vision_config=tower)
    elif family == "mistral3":
        config = _mistral(folder, text, tower, tokenizer)
    else:
        linear = {"key_head_dim": 8, "value_head_dim": 8, "num_key_heads": 2, "num_value_heads": 2}
        text = {f"linear_{key}": value for key, value in linear.items()} | text
        text = {"layer_types": ["linear_attention", "full_attention"], "partial_rotary_factor": 1.0} | text
        config, processor = _qwen(family, text, tokenizer, template("qwen3_vl"))
        processor.save_pretrained(folder)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer.chat_template = tiny.TEMPLATE
    tokenizer.save_pretrained(folder)
    return str(folder)


def _mistral(folder, text, tower, tokenizer):
    """Saves the processor too."""
    marks = dict(zip(("image_break_token", "image_token", "image_end_token"), _QWEN, strict=False))
    images = transformers.PixtralImageProcessor(size={"longest_edge": TILE}, patch_size={"height": 4, "width": 4})
    transformers.PixtralProcessor(images, tokenizer, patch_size=4, spatial_merge_size=2, **marks).save_pretrained(
        folder
    )
    return AutoConfig.for_model(
        "mistral3",
        text_config={"model_type": "ministral3", **tiny.OTHERS["ministral3"], **text},
        vision_config={"model_type": "pixtral", "head_dim": 16, **tower},
        image_token_index=tokenizer.convert_tokens_to_ids(marks["image_token"]),
        tie_word_embeddings=False,
    )


def make_hybrid(folder, family, **changes):
    """One of `tiny_hybrids`, with the processor that vLLM asks of a multimodal model."""
    tokenizer = make_tokenizer("qwen3_vl")
    tokenizer.chat_template = tiny.TEMPLATE
    tokenizer.save_pretrained(folder)
    if family != "qwen3_next":
        make_text_only(folder, "qwen3_5")
    return tiny_hybrids.save_weights(folder, family, vocab_size=len(tokenizer), **changes)


def _qwen(family, text, tokenizer, chat_template):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    tower = {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16}
    names = ["vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id"]
    if family == "qwen3_vl":
        # What deepstack adds after the last layer would reach no later token.
        text, tower = {**text, "num_hidden_layers": 3}, {**tower, "deepstack_visual_indexes": [0, 1]}
    config = AutoConfig.for_model(
        family,
        text_config={**text, "rope_parameters": rope, "tie_word_embeddings": True},
        vision_config={**_TOWER, **tower},
        tie_word_embeddings=True,
        **dict(zip(names, tokenizer.convert_tokens_to_ids(_QWEN), strict=True)),
    )
    shape = {"patch_size": 4, "size": {"shortest_edge": (2 * TILE) ** 2, "longest_edge": (4 * TILE) ** 2}}
    parts = transformers.Qwen2VLImageProcessor(**shape), tokenizer, transformers.Qwen3VLVideoProcessor(**shape)
    return config, transformers.Qwen3VLProcessor(*parts, chat_template=chat_template)


def _smol(family, text, tokenizer, chat_template):
    config = AutoConfig.for_model(
        family,
        text_config={**text, "model_type": "llama"},
        vision_config={**_TOWER, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": TILE},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tiny.END,
        scale_factor=2,
    )
    shape = {"size": {"longest_edge": 4 * TILE}, "max_image_size": {"longest_edge": TILE}}
    if family == "smolvlm":
        parts = transformers.SmolVLMImageProcessor(**shape), tokenizer, transformers.SmolVLMVideoProcessor()
        return config, transformers.SmolVLMProcessor(*parts, image_seq_len=4, chat_template=chat_template)
    pictures = transformers.Idefics3ImageProcessor(**shape)
    return config, transformers.Idefics3Processor(pictures, tokenizer, image_seq_len=4, chat_template=chat_template)


def picture(look, width=TILE, height=TILE):
    """A PNG file: of one colour if `look` names one, or of noise if it is a seed."""
    if isinstance(look, str):
        image = Image.new("RGB", (width, height), look)
    else:
        noise = torch.randint(256, (height, width, 3), generator=torch.Generator().manual_seed(look), dtype=torch.uint8)
        image = Image.fromarray(noise.numpy())
    file = BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


class Oracle:
    """The processor and the model's own forward pass, on one sequence at a time."""

    def __init__(self, path):
        self.processor = transformers.AutoProcessor.from_pretrained(path)
        self.model = AutoModelForImageTextToText.from_pretrained(path, dtype=torch.float32, attn_implementation="eager")
        self.qwen = self.model.eval().config.model_type == "qwen3_vl"
        unenlarged = {"shortest_edge": (TILE // 2) ** 2, "longest_edge": (4 * TILE) ** 2}
        self.arguments = {"size": unenlarged} if self.qwen else {"do_resize": False}

    def process(self, text, images):
        opened = [Image.open(BytesIO(image)) for image in images] or None
        return self.processor(text=text, images=opened, add_special_tokens=False, return_tensors="pt", **self.arguments)

    def prompt(self, text, images=()):
        """The ids of a user's turn, in which each @ stands for a picture."""
        parts = [{"type": "image"} if c == "@" else {"type": "text", "text": c} for c in text]
        rendered = self.processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
        return self.process(rendered, images)["input_ids"][0].tolist()

    def inputs(self, token_ids, images):
        inputs = {"input_ids": torch.tensor([token_ids])}
        if images:
            made = self.process(self.processor.image_token * len(images), images)
            inputs |= {name: made[name] for name in self.processor.image_processor.model_input_names}
            if self.qwen:
                inputs["mm_token_type_ids"] = (inputs["input_ids"] == self.model.config.image_token_id).long()
        return inputs

    def logits(self, token_ids, images=()):
        return self.model(**self.inputs(token_ids, images)).logits[0]

    def scores(self, trajectory, temperature=1.0):
        """Log-probs at the sampled tokens."""
        scores = []
        for s in trajectory.segments:
            logprobs = (self.logits(s.token_ids.tolist(), s.images)[:-1] / temperature).log_softmax(-1)
            scores.append(logprobs.gather(1, torch.tensor(s.token_ids[1:])[:, None])[torch.tensor(s.loss_mask[1:]), 0])
        return torch.cat(scores)
