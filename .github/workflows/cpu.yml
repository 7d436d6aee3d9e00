name: cpu

on:
  pull_request:
  push:
    branches: [main, "rc/**"]

permissions:
  contents: read

concurrency:
  group: cpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  pre-commit:
    name: pre-commit
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup # zizmor: ignore[self-repository]
      - run: uv sync
      - run: .ci/check-lock
      - run: uv run pre-commit run --all-files --show-diff-on-failure

  workflows:
    name: workflows
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup # zizmor: ignore[self-repository]
      - name: Run zizmor, actionlint and shellcheck
        run: |
          GOBIN="$RUNNER_TEMP/bin" go install github.com/rhysd/actionlint/cmd/actionlint@v1.7.12
          PATH="$RUNNER_TEMP/bin:$PATH" uv run .ci/lint-workflows

  trainer:
    name: trainer
    needs: pre-commit
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup # zizmor: ignore[self-repository]
      - run: uv run pytest tests/cpu --ignore tests/cpu/unit/test_environments.py

  gym:
    name: gym
    needs: pre-commit
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup # zizmor: ignore[self-repository]
      - run: uv run --no-dev --group test pytest tests/cpu/unit/test_environments.py

  rehearsal:
    name: rehearsal
    needs: pre-commit
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup # zizmor: ignore[self-repository]
      - run: uv run pytest tests/gpu --rehearse -m short --runs="$RUNNER_TEMP/scratch/runs"
      - if: failure()
        uses: ./.github/actions/upload-logs # zizmor: ignore[self-repository]
        with:
          name: rehearsal

  wheel:
    name: wheel
    needs: pre-commit
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup # zizmor: ignore[self-repository]
      - run: .ci/check-wheel
