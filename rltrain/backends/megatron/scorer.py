"""This worker's part of a model, and the pass of micro-batches through Megatron's pipeline."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.utils import unwrap_model
from torch import Tensor

from rltrain.backends.batching import token_budget
from rltrain.backends.expert_load import ExpertLoad
from rltrain.backends.megatron.arguments import without_recomputation
from rltrain.backends.megatron.configs import model_config
from rltrain.backends.megatron.files import ModelFiles
from rltrain.backends.megatron.kernels import choose_kernels
from rltrain.backends.megatron.lora import Adapters
from rltrain.backends.megatron.packing import Packer
from rltrain.backends.megatron.parallel_dims import ParallelDims
from rltrain.backends.megatron.plan import Plan
from rltrain.backends.megatron.stage import Stage, TokenScores
from rltrain.backends.megatron.weights import Reader, Weight, find_weights
from rltrain.backends.model_part import AdapterOff, ModelPart, ShareRecorder, gather
from rltrain.backends.protocol import Compute
from rltrain.backends.shares import MASKED_ROLES, InputSpec, MicroBatch, Share, ShareResult
from rltrain.config.schema.model import ModelConfig
from rltrain.errors import InputError
from rltrain.models.architecture import kept_in_fp32
from rltrain.models.cpu_offload import CpuOffload
from rltrain.models.export import load_value_head
from rltrain.models.loading import skeleton
from rltrain.models.lora import add_lora

log = logging.getLogger(__name__)


class MegatronScorer(ModelPart):
    """One worker's pipeline stages of a Megatron model, for forward passes."""

    def __init__(
        self, role: str, path: str, config: ModelConfig, compute: Compute, seed: int, dims: ParallelDims
    ) -> None:
        """The tensors have no values yet."""
        self._role, self._compute, self._dims, self._offload = role, compute, dims, CpuOffload()
        self._plan, own = Plan.of(path, dims.trainer, role), dims.trainer.megatron
        self._files, hf = ModelFiles(path), self._plan.hf
        hf.tie_word_embeddings = hf.tie_word_embeddings and self._files.tie()
        self._skeleton = skeleton(hf)
        self._base = [name for name, _ in self._skeleton.model.named_parameters()]
        kernels = choose_kernels(config.flash_attn, own, compute.device, compute.dtype)
        if role == "teacher":  # It has no backward pass, and may lack the modules that the policy recomputes.
            own = own.model_copy(update={"args": without_recomputation(own.args)})
        recompute = bool(config.gradient_checkpointing) and role != "teacher"
        settings = model_config(self._plan, kernels, own, compute.dtype, recompute)
        dims.take_device(self.offload)
        build = partial(Stage, self._plan, settings, compute, dims.groups, is_critic=role == "critic")
        self.stages = [build(index) for index in range(own.virtual_stages)]
        self._adapters, in_fp32 = None, kept_in_fp32(self._skeleton.model)
        if config.lora.rank:
            add_lora(self._skeleton, config.lora, seed)
            self._adapters = Adapters(self._skeleton)
        self._weights: list[Weight] = []
        for stage in self.stages:
            found = find_weights(stage, self._plan, dims.groups)
            for weight in found:
                if weight.names[0] in in_fp32 and hasattr(weight.modules[0], "gating"):
                    _route_in_fp32(weight.modules[0])
            self._weights += [*found, *(self._adapters.attach(stage, found, compute.device) if self._adapters else ())]
        self._packer = Packer(self.stages, dims.groups, compute.device)
        log.info(f"The {role} runs on Megatron with {kernels}.")
        if self.stages[0].config.moe_token_dispatcher_type == "flex":
            log.info(f"The {role} sends tokens to its experts with DeepEP.")

    @staticmethod
    def frozen(role: str, path: str, config: ModelConfig, compute: Compute, dims: ParallelDims) -> "MegatronScorer":
        """The model as a run starts from it."""
        scorer = MegatronScorer(role, path, config, compute, 0, dims)
        for stage in scorer.stages:
            stage.requires_grad_(False)
        scorer._start()
        return scorer

    def _start(self) -> None:
        files, path = self._files, self._plan.path
        files.add({name: p.detach() for name, p in self._skeleton.model.named_parameters() if ".lora_" in name})
        if self._role == "critic":
            files.add(load_value_head(path, self._skeleton).state_dict(prefix="value_head."))
        shapes = self._shapes(self._weights)
        unused = {"lm_head.weight"} if self._role == "critic" else set()
        if unplaced := set(self._base) - shapes.keys() - unused:
            raise InputError(f"trainer.backend=megatron cannot train {path}: it has no place for {min(unplaced)}.")
        for name, shape in shapes.items():
            if (stored := files.shapes.get(name)) != shape:
                found = f"has the shape {stored}" if stored else "is missing"
                raise InputError(f"{path} does not fit its config: {name} {found}, and should be {shape}.")
        self._read(self._weights, files)

    def _shapes(self, weights: Sequence[Weight]) -> dict[str, tuple[int, ...]]:
        """Over all stages."""
        own = {name: shape for weight in weights for name, shape in weight.shapes.items()}
        return {name: shape for shapes in gather(own) for name, shape in shapes.items()}

    def _read(self, weights: Sequence[Weight], reader: Reader) -> None:
        for weight in weights:
            for tensor, value in weight.read(reader):
                self._assign(tensor, value)

    def _assign(self, tensor: Tensor, value: Tensor) -> None:
        tensor.detach().copy_(value)

    def input_spec(self) -> InputSpec:
        groups = self._dims.groups
        return InputSpec(
            packing=self._packer.packing,
            token_budget=token_budget(self._compute) * groups.cp.size(),
            data_rank=groups.dp.rank(),
            data_size=groups.dp.size(),
            pipeline_size=groups.pp.size(),
            computes_loss=self.stages[-1].post_process,
            replays_experts=self._compute.routing_replay and self._role == "policy",
            expert_layers=tuple(self._packer.expert_layers.values()),
            uses_sampling_masks=self._role in MASKED_ROLES and self.stages[-1].post_process,
        )

    @torch.no_grad()
    def score_share(self, share: Share) -> ShareResult:
        self._restore()
        recorder = ShareRecorder(self._dims.reports)
        self._run(self.stages, share.micro_batches, lambda batch, found: recorder.record(batch, found.scores, None))
        return recorder.result

    def without_adapter(self) -> AdapterOff:
        assert self._adapters
        return AdapterOff(self, self._adapters.disabled)

    def offload(self) -> None:
        device = self._compute.device
        if device.type == "cuda" or self._dims.trainer.megatron.offload:
            for module in (module for stage in self.stages for module in stage.modules()):
                getattr(module, "_fp8_workspaces", {}).clear()  # TransformerEngine makes its FP8 weights again.
            self._offload.offload(tensor for tensor in self._tensors() if tensor.device.type == device.type)

    def _tensors(self) -> list[Tensor]:
        return [tensor for weight in self._weights for tensor in weight.tensors]

    def _restore(self, needed: list[Tensor] | None = None) -> None:
        self._dims.take_device(self.offload)
        self._offload.restore(needed)

    def _run(
        self,
        models: list[Any],
        batches: list[MicroBatch],
        loss_of: Callable[[MicroBatch, TokenScores], Tensor],
        load: ExpertLoad | None = None,
    ) -> None:
        """With the backward pass, unless gradients are off. `models` are the stages, or their wrappers."""
        if not batches:
            return
        trains = torch.is_grad_enabled()

        def forward(remaining: Iterator[MicroBatch], model: Any) -> tuple[Tensor, Any]:
            batch, stage = next(remaining), unwrap_model(model)
            row = self._packer.pack(batch)

            def loss(hidden: Tensor) -> tuple[Tensor, Tensor, None]:
                share = loss_of(batch, stage.score(hidden, row, batch.needs_entropy))
                return share.clone(), torch.tensor(0), None  # Given a count of tokens, Megatron leaves it unscaled.

            hidden = stage.run(row)
            if load and batch.rows:
                load.add(row.sampled_experts(self._dims.groups.tp.rank()))
            return hidden, loss

        for stage in self.stages:
            stage.train(trains)  # Recomputation depends on it. There is no dropout.
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[iter(batches) for _ in models],
            model=models,
            num_microbatches=len(batches),
            seq_length=1,  # The stages tell each other their shapes.
            micro_batch_size=1,
            forward_only=not trains,
        )


def _route_in_fp32(router: Any) -> None:
    """Megatron would round the router's weight to the model's dtype, and its kernel takes no other."""
    router.weight.data = router.weight.data.float()
    router.gating = lambda hidden: torch.nn.functional.linear(hidden.float(), router.weight)
