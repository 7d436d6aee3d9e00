"""The keys that have no setting here: those that are not needed, and those that ask for something not offered."""

from typing import Any

from rltrain.compat.verl.command import ACTOR, MODEL, ROLLOUT, Command
from rltrain.config.load import fields
from rltrain.errors import suggest

_AGENTS = "tools are Python functions here. Set agent.tools, or rollout.function for a loop of your own."

_NOT_OFFERED: list[tuple[str, tuple[Any, ...], str]] = [
    (f"{ROLLOUT}.do_sample", (True,), "greedy responses cannot be trained on. Lower the temperature."),
    (f"{ROLLOUT}.ignore_eos {ROLLOUT}.over_sample_rate", (False,), "every response runs to its own end."),
    (f"{ROLLOUT}.multi_turn.enable *.tool_config_path *_config_path", (False,), _AGENTS),
    (f"{ROLLOUT}.agent.default_agent_loop", ("single_turn_agent",), _AGENTS),
    (f"{ROLLOUT}.skip_rollout", (False,), "set rollout.save in one run, and rollout.load in the next."),
    (f"{ROLLOUT}.*_parallel_size", (1,), "an engine divides by tensors only. Set rollout.tp and rollout.replicas."),
    (f"{MODEL}.exclude_modules", (), "name the layers to adapt instead, in target_modules."),
    (f"{MODEL}.lora.target_modules", (), "give transformers' names for them, in model.lora.target_modules."),
    (f"{MODEL}.lora.dropout", (0,), "dropout would make the trainer's log-probs differ from the sampler's."),
    (f"{MODEL}.mtp.enable*", (False,), "trainer.megatron.train_mtp trains those layers. Nothing samples with them."),
    (
        "*.override_config.* *.hf_config_path *.tokenizer_path data.tokenizer *.external_lib",
        (),
        "a model's config and tokenizer come from its folder. Save the changed model, and name that.",
    ),
    (f"{ACTOR}.freeze_vision_tower", (False,), "train a LoRA adapter, on the layers that target_modules names."),
    (f"{ACTOR}.loss_scale_factor", (), "fixed_length divides by rollout.max_new_tokens. Scale the rate instead."),
    ("*.optim.num_cycles", (0.5,), "the cosine falls once, over the whole run."),
    ("actor_rollout_ref.ref.model.*", (), "the reference is the starting model. To learn from another, set distill."),
    ("critic.enable", (True,), "the critic comes with algorithm.adv_estimator=gae, and only with it."),
    ("algorithm.use_pf_ppo", (False,), "choose what to train on with a function, named as rollout.filter."),
    ("algorithm.filter_groups.enable", (False,), "set rollout.filter=varied."),
    ("*.bypass_mode", (False,), "a run clips against the trainer's log-probs. Set rollout_is=token for the sampler's."),
    ("*.rollout_is_batch_normalize", (False,), "importance weights are truncated, and never divided by their mean."),
    ("data.train_max_samples", (-1,), "set trainer.total_training_steps, or name a shorter file."),
    ("data.reward_fn_key", ("data_source",), "name that column as an argument of the reward, or as data.env_key."),
    (
        "data.custom_cls.* data.sampler.* data.datagen.*",
        (),
        "write the rows to a file, or give them from an environment's tasks().",
    ),
    ("reward_model.sandbox_fusion.url", (), "env.id=code runs tests in a local sandbox."),
    ("trainer.val_only", (False,), "run `rltrain eval`."),
    ("trainer.default_hdfs_dir", (), "a run is saved to a folder. Set trainer.default_local_dir."),
    ("actor_rollout_ref.hybrid_engine", (True,), "set cluster.share_devices=false."),
]
"""Patterns of keys, the values beside null that ask for nothing, and the nearest equivalent."""

_NOT_NEEDED = {
    "batches are packed and split by trainer.micro_batch_tokens, which does not change the gradient": (
        "*micro_batch_size* *max_token_len_per_gpu *use_dynamic_bsz *.use_remove_padding trainer.balance_batch "
        "data.val_batch_size *.use_prefix_grouper"
    ),
    "the trainer and the engines make room for each other by themselves": (
        "*.param_offload *.optimizer_offload *.grad_offload *.free_cache_engine *.multi_stage_wake_up"
    ),
    "the critic and the reference run as the policy does": (
        "actor_rollout_ref.ref.* critic.megatron.* critic.model.fsdp_config.* critic.strategy "
        "critic.ulysses_sequence_parallel_size critic.model.enable_gradient_checkpointing"
    ),
    "weights have an fp32 master, and model.dtype is what they compute in": "*.model_dtype *.mixed_precision.* *.dtype",
    "Megatron reads the weights at model.path as they are": "*.dist_checkpointing_* *_dist_checkpointing *mbridge",
    "layers are shared evenly among stages, unless trainer.megatron.stage_layers is set": (
        "*_pipeline_stage *_pipeline_split"
    ),
    "they only tune kernels and memory, as trainer.fsdp and trainer.megatron do here": (
        "*.use_fused_kernels *.fused_kernel_options.* *.use_liger *.use_torch_compile *.tiled_mlp.* *.fsdp_config.* "
        "*.entropy_from_logits_with_chunking *.entropy_checkpointing *.enable_activation_offload *_fusion "
        "*.recompute_* *.attention_backend *.deallocate_pipeline_outputs *.persist_layer_norm *.moe_grouped_gemm "
        "*.moe_router_dtype *.moe_token_dispatcher_type *.moe_enable_deepep *.moe_shared_expert_overlap "
        "*.sequence_parallel *.override_ddp_config.* *.use_distributed_optimizer *.optimizer_cpu_offload "
        "*.optimizer_offload_fraction *.overlap_cpu_optimizer_d2h_h2d *.use_precision_aware_optimizer "
        "*.cudagraph_capture_sizes"
    ),
    "engines are always asynchronous, are sent their weights and return log-probs": (
        "*.rollout.mode *.load_format *.layered_summon *.checkpoint_engine.* *.calculate_log_probs "
        "*.enable_prefix_caching *.max_model_len *.disable_log_stats *.agent.num_workers"
    ),
    "what they tune is off": f"{ROLLOUT}.multi_turn.* algorithm.pf_ppo.* reward_model.sandbox_fusion.*",
    "the reward runs in worker processes, which reward.workers counts": (
        "reward_model.rollout.* reward_model.num_workers *.use_reward_loop *.launch_reward_fn_async "
        "reward_model.enable_resource_pool reward_model.n_gpus_per_node reward_model.nnodes reward_model.strategy"
    ),
    "rows are read by the driver and kept as messages": (
        "data.return_* data.dataloader_num_workers data.*_prompts_workers *.use_shm data.validation_shuffle"
    ),
    "evaluations' responses are saved in the run's folder": "trainer.log_val_generations trainer.validation_data_dir",
    "a checkpoint is always whole, with its critic": "*.checkpoint.*_contents trainer.max_critic_ckpt_to_keep",
    "no profiler is built in, and `rltrain report` shows where the time went": "*.profiler.* global_profiler.*",
    "there is one kind of worker, and cluster.timeout_s limits every wait for one": (
        "trainer.use_legacy_worker_impl *.nccl_timeout trainer.ray_wait_register_center_timeout ray_kwargs.*"
    ),
}


def settle_leftovers(command: Command) -> None:
    ours = [key for key, _ in fields()]
    for key in command.typed:
        is_ours = any(key == own or key.startswith(f"{own}.") for own in ours)
        if is_ours and key not in command.known and not command.is_skipped(key):
            command.pass_on(key)
    for patterns, harmless, advice in _NOT_OFFERED:
        for key in command.unsettled(*patterns.split()):
            if command.peek(key, None, object) in (None, *harmless):
                command.take(key, None, "how it always is here", object)
            else:
                command.refuse(key, advice)
    for reason, patterns in _NOT_NEEDED.items():
        command.skip(reason, *patterns.split())
    for key in command.unsettled("*"):
        hint = suggest(key, [*command.known, *ours]) or " `rltrain settings` lists what can be set."
        command.refuse(key, f"it has no equivalent here.{hint}")
