"""The held-out loss of a saved model, on one device."""

import gc

from rltrain.backends.fsdp import FsdpScorer
from rltrain.backends.protocol import Compute
from rltrain.config.schema import Config
from rltrain.evaluation.held_out import held_out_loss
from rltrain.launch.examples import Examples
from rltrain.launch.inputs import Inputs
from rltrain.launch.prompts import Prompts
from rltrain.models.loading import choose_device, choose_dtype
from rltrain.types import Metrics

_ROWS_AT_ONCE = 256


def score_losses(config: Config, inputs: Inputs) -> Metrics:
    assert config.model.path
    prompts, device = Prompts(config, inputs), choose_device(config.trainer.device)
    sets = {name: Examples(rows, prompts.chat, prompts.model, config.data) for name, rows in inputs.held_out.items()}
    compute = Compute(device, choose_dtype(config.model.dtype, device))
    model = FsdpScorer.frozen("policy", config.model.path, config.model, compute)
    losses: Metrics = {f"eval/{name}/loss": held_out_loss(model, own, _ROWS_AT_ONCE) for name, own in sets.items()}
    model.offload()  # An engine may need the device next.
    del model
    gc.collect()
    return losses
