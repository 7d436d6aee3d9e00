name: e2e_ppo_trainer

on:
  pull_request:
    paths: &paths
      - rltrain/**
      - rlgym/**
      - examples/**
      - tests/gpu/**
      - tests/cpu/support/parity.py
      - tests/cpu/support/tiny.py
      - pyproject.toml
      - requirements.lock
      - .ci/gpu*
      - .ci/apt-install
      - .github/actions/**
      - .github/workflows/e2e_ppo_trainer.yml
      - .github/workflows/gpu_jobs.yml
  push:
    branches: [main, "rc/**"]
    paths: *paths

permissions:
  contents: read

concurrency:
  group: e2e-${{ github.ref }}
  cancel-in-progress: true

jobs:
  rehearsal:
    name: rehearsal
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    outputs:
      batches: ${{ steps.select.outputs.batches }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup # zizmor: ignore[self-repository]
      - run: uv run rltrain prepare gsm8k --to data/gsm8k
      - run: uv run rltrain prepare geo3k --to data/geo3k
      - run: >-
          uv run pytest tests/gpu --rehearse -m e2e --gsm8k=data/gsm8k --geo3k=data/geo3k
          --runs="$RUNNER_TEMP/scratch/runs"
      - if: failure()
        uses: ./.github/actions/upload-logs # zizmor: ignore[self-repository]
        with:
          name: rehearsal
      - id: select
        name: Choose the GPU jobs
        env:
          GPU_EVALUATE: ${{ vars.GPU_EVALUATE }}
        run: |
          SCENARIOS=$(uv run python .ci/gpu_workflow.py --table)
          SCENARIOS=$SCENARIOS python3 .ci/gpu_select.py --unlabelled e2e >> "$GITHUB_OUTPUT"

  gpu:
    name: ${{ matrix.batch.label }}
    needs: rehearsal
    # A repository without GPU_IMAGE has no GPU runners, and the jobs would queue for a day.
    if: needs.rehearsal.outputs.batches != '[]' && vars.GPU_IMAGE != ''
    strategy:
      matrix:
        batch: ${{ fromJSON(needs.rehearsal.outputs.batches) }}
    uses: ./.github/workflows/gpu_jobs.yml # zizmor: ignore[self-repository]
    with:
      batch: ${{ toJSON(matrix.batch) }}
    secrets:
      HF_TOKEN: ${{ secrets.HF_TOKEN }}
      WANDB_API_KEY: ${{ secrets.WANDB_API_KEY }}
