# Generated from .ci/gpu_workflow.template.yml and tests/gpu by: uv run python .ci/gpu_workflow.py
name: gpu

on:
  pull_request:
    types: [labeled, synchronize, reopened]
  workflow_dispatch:
    inputs:
      target:
        description: A label, or one scenario
        type: choice
        options:
          - "run-ci-short"
          - "run-ci-fsdp"
          - "run-ci-megatron"
          - "run-ci-precision"
          - "run-ci-ckpt"
          - "run-ci-learn"
          - "run-ci-e2e"
          - "run-ci-one_gpu"
          - "run-ci-image"
          - "engine_groups"
          - "gsm8k_async"
          - "lora_async"
          - "gsm8k_sync"
          - "lora_on_one_gpu_without_ray"
          - "megatron_against_fsdp"
          - "distill_in_the_run"
          - "distill_from_an_engine_group"
          - "geo3k_qwen3_vl_4b"
          - "on_policy_on_shared_gpus"
          - "on_policy_on_separate_gpus"
          - "tool_calls_over_several_turns"
          - "qwen3_30b_a3b"
          - "moonlight_with_replay"
          - "moonlight_without_replay"
          - "flash_attn_override"
          - "glm4_9b"
          - "qwen3_4b_ppo"
          - "qwen3_4b_critic_only"
          - "megatron_weights_reach_vllm"
          - "mimo_multi_token_prediction"
          - "sample_then_train"
          - "dense_layouts"
          - "expert_layouts"
          - "resume_fsdp"
          - "resume_fsdp_from_a_background_save"
          - "resume_megatron"
          - "resume_megatron_from_a_background_save"
          - "gsm8k_ppo_accuracy"
          - "gsm8k_grpo_lora_accuracy"
          - "ppo_with_a_function_reward"
          - "ppo_with_lora"
          - "grpo_with_a_function_reward"
          - "grpo_with_lora"
          - "grpo_with_qlora"
          - "ppo_with_a_reward_model"
          - "grpo_with_lora_on_geo3k"
          - "bf16_at_a_real_size"
          - "lora_at_a_real_size"
          - "gradients_are_the_cpus"
          - "a_mixture_of_experts_learns_in_bf16"
          - "resume_on_one_gpu"
          - "weights_reach_a_colocated_engine"
          - "on_policy_on_one_gpu"
          - "training_kernels_equal_their_formulas"
          - "decoding_kernels_and_graphs"
          - "control_on_one_gpu"
      infinite_run:
        description: Repeat with new seeds until a round fails, for up to 20 hours
        type: boolean
        default: false
      evaluate:
        description: Evaluate during the runs
        type: boolean
        default: true

permissions:
  contents: read

# Each label has a group of its own, so that adding one cancels nothing else. Pushes share one.
concurrency:
  group: gpu-${{ github.ref }}-${{ github.event.label.name || inputs.target || 'push' }}-${{ inputs.infinite_run }}
  cancel-in-progress: true

jobs:
  select:
    name: select
    if: >-
      github.event_name == 'workflow_dispatch' || startsWith(github.event.label.name, 'run-ci-')
      || (github.event.action != 'labeled' && contains(join(github.event.pull_request.labels.*.name), 'run-ci-'))
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    outputs:
      batches: ${{ steps.select.outputs.batches }}
      idle: ${{ steps.select.outputs.idle }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
          # The merge commit and its parents, which show what a pull request changes.
          fetch-depth: 2
      - id: select
        name: Choose the GPU jobs
        run: python3 .ci/gpu_select.py >> "$GITHUB_OUTPUT"
        env:
          GPU_EVALUATE: ${{ vars.GPU_EVALUATE }}
          SCENARIOS: |
            {
            "short": [
              {"name": "engine_groups", "gpus": 4, "minutes": 30, "node_id": "tests/gpu/test_engine_groups.py::test_engine_groups", "files": ["tests/gpu/test_engine_groups.py", "examples/gsm8k_engine_groups.yaml"], "prepared": null},
              {"name": "gsm8k_async", "gpus": 4, "minutes": 30, "node_id": "tests/gpu/test_gsm8k_async.py::test_gsm8k_async", "files": ["tests/gpu/test_gsm8k_async.py", "examples/gsm8k_async.yaml"], "prepared": null},
              {"name": "lora_async", "gpus": 2, "minutes": 30, "node_id": "tests/gpu/test_gsm8k_async.py::test_lora_async", "files": ["tests/gpu/test_gsm8k_async.py", "examples/gsm8k_async.yaml"], "prepared": null},
              {"name": "gsm8k_sync", "gpus": 2, "minutes": 30, "node_id": "tests/gpu/test_gsm8k_sync.py::test_gsm8k_sync", "files": ["tests/gpu/test_gsm8k_sync.py", "examples/gsm8k_grpo.yaml"], "prepared": null},
              {"name": "lora_on_one_gpu_without_ray", "gpus": 1, "minutes": 30, "node_id": "tests/gpu/test_gsm8k_sync.py::test_lora_on_one_gpu_without_ray", "files": ["tests/gpu/test_gsm8k_sync.py", "examples/gsm8k_grpo_lora.yaml"], "prepared": null}
            ],
            "fsdp": [
              {"name": "megatron_against_fsdp", "gpus": 2, "minutes": 30, "node_id": "tests/gpu/test_backends_agree.py::test_megatron_against_fsdp", "files": ["tests/gpu/test_backends_agree.py", "examples/qwen3_0.6b_megatron.yaml"], "prepared": null},
              {"name": "distill_in_the_run", "gpus": 2, "minutes": 60, "node_id": "tests/gpu/test_distillation.py::test_distill_in_the_run", "files": ["tests/gpu/test_distillation.py", "examples/gsm8k_distill_qwen3.yaml"], "prepared": null},
              {"name": "distill_from_an_engine_group", "gpus": 2, "minutes": 60, "node_id": "tests/gpu/test_distillation.py::test_distill_from_an_engine_group", "files": ["tests/gpu/test_distillation.py", "examples/gsm8k_distill_qwen3.yaml"], "prepared": null},
              {"name": "geo3k_qwen3_vl_4b", "gpus": 4, "minutes": 60, "node_id": "tests/gpu/test_geo3k.py::test_geo3k_qwen3_vl_4b", "files": ["tests/gpu/test_geo3k.py", "examples/geo3k_qwen3_vl_4b.yaml"], "prepared": null},
              {"name": "on_policy_on_shared_gpus", "gpus": 4, "minutes": 60, "node_id": "tests/gpu/test_on_policy.py::test_on_policy_on_shared_gpus", "files": ["tests/gpu/test_on_policy.py", "examples/qwen3_4b_on_policy.yaml"], "prepared": null},
              {"name": "on_policy_on_separate_gpus", "gpus": 6, "minutes": 60, "node_id": "tests/gpu/test_on_policy.py::test_on_policy_on_separate_gpus", "files": ["tests/gpu/test_on_policy.py", "examples/qwen3_4b_on_policy.yaml"], "prepared": null},
              {"name": "tool_calls_over_several_turns", "gpus": 4, "minutes": 60, "node_id": "tests/gpu/test_tool_calls.py::test_tool_calls_over_several_turns", "files": ["tests/gpu/test_tool_calls.py", "examples/gsm8k_tool_qwen3_4b.yaml"], "prepared": null}
            ],
            "megatron": [
              {"name": "qwen3_30b_a3b", "gpus": 8, "minutes": 120, "node_id": "tests/gpu/test_experts.py::test_qwen3_30b_a3b", "files": ["tests/gpu/test_experts.py", "examples/qwen3_30b_a3b.yaml"], "prepared": null},
              {"name": "moonlight_with_replay", "gpus": 8, "minutes": 120, "node_id": "tests/gpu/test_experts.py::test_moonlight_with_replay", "files": ["tests/gpu/test_experts.py", "examples/moonlight_16b_a3b.yaml"], "prepared": null},
              {"name": "moonlight_without_replay", "gpus": 8, "minutes": 60, "node_id": "tests/gpu/test_experts.py::test_moonlight_without_replay", "files": ["tests/gpu/test_experts.py", "examples/moonlight_16b_a3b.yaml"], "prepared": null},
              {"name": "flash_attn_override", "gpus": 2, "minutes": 30, "node_id": "tests/gpu/test_flash_attn_override.py::test_flash_attn_override", "files": ["tests/gpu/test_flash_attn_override.py", "examples/qwen3_0.6b_megatron.yaml"], "prepared": null},
              {"name": "glm4_9b", "gpus": 8, "minutes": 45, "node_id": "tests/gpu/test_glm4.py::test_glm4_9b", "files": ["tests/gpu/test_glm4.py", "examples/glm4_9b.yaml"], "prepared": null},
              {"name": "qwen3_4b_ppo", "gpus": 4, "minutes": 45, "node_id": "tests/gpu/test_megatron_ppo.py::test_qwen3_4b_ppo", "files": ["tests/gpu/test_megatron_ppo.py", "examples/qwen3_4b_ppo.yaml"], "prepared": null},
              {"name": "qwen3_4b_critic_only", "gpus": 4, "minutes": 45, "node_id": "tests/gpu/test_megatron_ppo.py::test_qwen3_4b_critic_only", "files": ["tests/gpu/test_megatron_ppo.py", "examples/qwen3_4b_ppo.yaml"], "prepared": null},
              {"name": "megatron_weights_reach_vllm", "gpus": 2, "minutes": 30, "node_id": "tests/gpu/test_megatron_sync.py::test_megatron_weights_reach_vllm", "files": ["tests/gpu/test_megatron_sync.py", "examples/qwen3_0.6b_megatron.yaml"], "prepared": null},
              {"name": "mimo_multi_token_prediction", "gpus": 4, "minutes": 60, "node_id": "tests/gpu/test_mimo.py::test_mimo_multi_token_prediction", "files": ["tests/gpu/test_mimo.py", "examples/mimo_7b_mtp.yaml"], "prepared": null},
              {"name": "sample_then_train", "gpus": 2, "minutes": 30, "node_id": "tests/gpu/test_sample_then_train.py::test_sample_then_train", "files": ["tests/gpu/test_sample_then_train.py", "examples/qwen3_0.6b_megatron.yaml"], "prepared": null}
            ],
            "precision": [
              {"name": "dense_layouts", "gpus": 8, "minutes": 60, "node_id": "tests/gpu/test_layouts.py::test_dense_layouts", "files": ["tests/gpu/test_layouts.py", "examples/qwen3_0.6b_megatron.yaml"], "prepared": null},
              {"name": "expert_layouts", "gpus": 4, "minutes": 45, "node_id": "tests/gpu/test_layouts.py::test_expert_layouts", "files": ["tests/gpu/test_layouts.py", "examples/qwen3_0.6b_megatron.yaml"], "prepared": null}
            ],
            "ckpt": [
              {"name": "resume_fsdp", "gpus": 2, "minutes": 30, "node_id": "tests/gpu/test_checkpoints.py::test_resume_fsdp", "files": ["tests/gpu/test_checkpoints.py", "examples/gsm8k_grpo.yaml"], "prepared": null},
              {"name": "resume_fsdp_from_a_background_save", "gpus": 2, "minutes": 30, "node_id": "tests/gpu/test_checkpoints.py::test_resume_fsdp_from_a_background_save", "files": ["tests/gpu/test_checkpoints.py", "examples/gsm8k_grpo.yaml"], "prepared": null},
              {"name": "resume_megatron", "gpus": 2, "minutes": 30, "node_id": "tests/gpu/test_checkpoints.py::test_resume_megatron", "files": ["tests/gpu/test_checkpoints.py", "examples/qwen3_0.6b_megatron.yaml"], "prepared": null},
              {"name": "resume_megatron_from_a_background_save", "gpus": 2, "minutes": 30, "node_id": "tests/gpu/test_checkpoints.py::test_resume_megatron_from_a_background_save", "files": ["tests/gpu/test_checkpoints.py", "examples/qwen3_0.6b_megatron.yaml"], "prepared": null}
            ],
            "learn": [
              {"name": "gsm8k_ppo_accuracy", "gpus": 1, "minutes": 360, "node_id": "tests/gpu/test_published_results.py::test_gsm8k_ppo_accuracy", "files": ["tests/gpu/test_published_results.py", "examples/gsm8k_ppo.yaml"], "prepared": null},
              {"name": "gsm8k_grpo_lora_accuracy", "gpus": 1, "minutes": 180, "node_id": "tests/gpu/test_published_results.py::test_gsm8k_grpo_lora_accuracy", "files": ["tests/gpu/test_published_results.py", "examples/gsm8k_grpo_lora.yaml"], "prepared": null}
            ],
            "e2e": [
              {"name": "ppo_with_a_function_reward", "gpus": 2, "minutes": 30, "node_id": "tests/gpu/test_ppo_trainer.py::test_ppo_with_a_function_reward", "files": ["tests/gpu/test_ppo_trainer.py", "examples/gsm8k_ppo.yaml"], "prepared": "gsm8k"},
              {"name": "ppo_with_lora", "gpus": 1, "minutes": 30, "node_id": "tests/gpu/test_ppo_trainer.py::test_ppo_with_lora", "files": ["tests/gpu/test_ppo_trainer.py", "examples/gsm8k_ppo.yaml"], "prepared": "gsm8k"},
              {"name": "grpo_with_a_function_reward", "gpus": 1, "minutes": 30, "node_id": "tests/gpu/test_ppo_trainer.py::test_grpo_with_a_function_reward", "files": ["tests/gpu/test_ppo_trainer.py", "examples/gsm8k_grpo.yaml"], "prepared": "gsm8k"},
              {"name": "grpo_with_lora", "gpus": 2, "minutes": 30, "node_id": "tests/gpu/test_ppo_trainer.py::test_grpo_with_lora", "files": ["tests/gpu/test_ppo_trainer.py", "examples/gsm8k_grpo_lora.yaml"], "prepared": "gsm8k"},
              {"name": "grpo_with_qlora", "gpus": 1, "minutes": 30, "node_id": "tests/gpu/test_ppo_trainer.py::test_grpo_with_qlora", "files": ["tests/gpu/test_ppo_trainer.py", "examples/gsm8k_grpo_lora.yaml"], "prepared": "gsm8k"},
              {"name": "ppo_with_a_reward_model", "gpus": 1, "minutes": 30, "node_id": "tests/gpu/test_ppo_trainer.py::test_ppo_with_a_reward_model", "files": ["tests/gpu/test_ppo_trainer.py", "examples/gsm8k_ppo_reward_model.yaml"], "prepared": "gsm8k"},
              {"name": "grpo_with_lora_on_geo3k", "gpus": 2, "minutes": 60, "node_id": "tests/gpu/test_ppo_trainer.py::test_grpo_with_lora_on_geo3k", "files": ["tests/gpu/test_ppo_trainer.py", "examples/geo3k_qwen3_vl_4b.yaml"], "prepared": "geo3k"}
            ],
            "one_gpu": [
              {"name": "bf16_at_a_real_size", "gpus": 1, "minutes": 8, "node_id": "tests/gpu/test_one_gpu.py::test_bf16_at_a_real_size", "files": ["tests/gpu/test_one_gpu.py", "examples/gsm8k_grpo.yaml"], "prepared": null},
              {"name": "lora_at_a_real_size", "gpus": 1, "minutes": 8, "node_id": "tests/gpu/test_one_gpu.py::test_lora_at_a_real_size", "files": ["tests/gpu/test_one_gpu.py", "examples/gsm8k_grpo_lora.yaml"], "prepared": null},
              {"name": "gradients_are_the_cpus", "gpus": 1, "minutes": 8, "node_id": "tests/gpu/test_one_gpu.py::test_gradients_are_the_cpus", "files": ["tests/gpu/test_one_gpu.py", "examples/gsm8k_ppo.yaml"], "prepared": null},
              {"name": "a_mixture_of_experts_learns_in_bf16", "gpus": 1, "minutes": 8, "node_id": "tests/gpu/test_one_gpu.py::test_a_mixture_of_experts_learns_in_bf16", "files": ["tests/gpu/test_one_gpu.py", "examples/gsm8k_grpo.yaml"], "prepared": null},
              {"name": "resume_on_one_gpu", "gpus": 1, "minutes": 8, "node_id": "tests/gpu/test_one_gpu.py::test_resume_on_one_gpu", "files": ["tests/gpu/test_one_gpu.py", "examples/gsm8k_grpo.yaml"], "prepared": null},
              {"name": "weights_reach_a_colocated_engine", "gpus": 1, "minutes": 8, "node_id": "tests/gpu/test_one_gpu.py::test_weights_reach_a_colocated_engine", "files": ["tests/gpu/test_one_gpu.py", "examples/gsm8k_grpo.yaml"], "prepared": null},
              {"name": "on_policy_on_one_gpu", "gpus": 1, "minutes": 8, "node_id": "tests/gpu/test_one_gpu.py::test_on_policy_on_one_gpu", "files": ["tests/gpu/test_one_gpu.py", "examples/gsm8k_grpo.yaml"], "prepared": null},
              {"name": "training_kernels_equal_their_formulas", "gpus": 1, "minutes": 8, "node_id": "tests/gpu/test_one_gpu.py::test_training_kernels_equal_their_formulas", "files": ["tests/gpu/test_one_gpu.py", "examples/gsm8k_grpo.yaml"], "prepared": null},
              {"name": "decoding_kernels_and_graphs", "gpus": 1, "minutes": 8, "node_id": "tests/gpu/test_one_gpu.py::test_decoding_kernels_and_graphs", "files": ["tests/gpu/test_one_gpu.py", "examples/gsm8k_grpo.yaml"], "prepared": null},
              {"name": "control_on_one_gpu", "gpus": 1, "minutes": 8, "node_id": "tests/gpu/test_one_gpu.py::test_control_on_one_gpu", "files": ["tests/gpu/test_one_gpu.py", "examples/control/ppo_cartpole.yaml"], "prepared": null}
            ]
            }

  # Nothing waits for this: after its minutes of installing, an older commit's jobs could cancel a newer one's.
  current:
    name: the list of scenarios is current
    needs: select
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup # zizmor: ignore[self-repository]
      - run: uv run --no-dev --group test python .ci/gpu_workflow.py --check

  run:
    name: ${{ matrix.batch.label }}
    needs: select
    if: needs.select.outputs.batches != '[]'
    strategy:
      fail-fast: false
      matrix:
        batch: ${{ fromJSON(needs.select.outputs.batches) }}
    # Shared with the earlier run that this label started, which a push thus cancels.
    concurrency:
      group: gpu-jobs-${{ github.event.pull_request.number || github.run_id }}-${{ matrix.batch.label }}
      cancel-in-progress: true
    uses: ./.github/workflows/gpu_jobs.yml # zizmor: ignore[self-repository]
    with:
      batch: ${{ toJSON(matrix.batch) }}
    secrets:
      HF_TOKEN: ${{ secrets.HF_TOKEN }}
      WANDB_API_KEY: ${{ secrets.WANDB_API_KEY }}

  # Joins the group of a label that starts nothing this time, to cancel its jobs for an earlier commit.
  idle:
    name: ${{ matrix.label }} ran nothing
    needs: select
    if: needs.select.outputs.idle != '[]'
    strategy:
      fail-fast: false
      matrix:
        label: ${{ fromJSON(needs.select.outputs.idle) }}
    concurrency:
      group: gpu-jobs-${{ github.event.pull_request.number || github.run_id }}-${{ matrix.label }}
      cancel-in-progress: true
    permissions: {}
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    steps:
      - run: echo "This label starts no scenario for this commit. After a push to a fork, remove it and add it again."
