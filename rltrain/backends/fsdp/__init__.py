"""The `fsdp` backend: a transformers model, whole in one worker or sharded over several by FSDP2."""

from rltrain.backends.fsdp.backend import FsdpBackend
from rltrain.backends.fsdp.scorer import FsdpScorer
from rltrain.backends.protocol import Compute

__all__ = ["Compute", "FsdpBackend", "FsdpScorer"]
