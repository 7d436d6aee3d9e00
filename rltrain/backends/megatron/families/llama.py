"""Llama 2 and 3, and the many models that take its `model_type`, such as SmolLM2."""

from rltrain.backends.megatron.family import ATTENTION, MLP, NORMS, Family

FAMILY = Family(layer={**NORMS, **ATTENTION, **MLP})
