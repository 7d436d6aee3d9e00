"""QLoRA as transformers, PEFT and bitsandbytes' own layers compute it."""

import peft
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from rltrain.models.bitsandbytes_import import import_bitsandbytes

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def rounded(weight):
    functional = import_bitsandbytes().functional
    return functional.dequantize_4bit(*functional.quantize_4bit(weight.reshape(-1, 64), quant_type="nf4")).view_as(
        weight
    )


def load(path, adapter=None, auto=AutoModelForCausalLM, stored=False, **options):
    """transformers leaves fused experts as they are, so they are rounded here. `stored` files are already in NF4."""
    layer = import_bitsandbytes().nn.Linear4bit
    given = {} if stored else {"quantization_config": BitsAndBytesConfig(**NF4 | options)}
    model = auto.from_pretrained(path, dtype=torch.float32, attn_implementation="eager", device_map="cpu", **given)
    for module in model.modules():
        if isinstance(module, layer):
            module.support_avx512bf16_for_cpu = False  # That kernel rounds to bfloat16, and has no gradient.
    for name, weight in model.named_parameters():
        if ".experts." in name and weight.ndim == 3 and not stored:
            weight.data = rounded(weight.data)
    return (peft.PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model).eval()
