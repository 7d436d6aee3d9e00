# Everything that the GPU scenarios need, for x86-64. See docs/ci.md.
# The toolkit compiles extensions for torch, so its version is that of cuda-toolkit in requirements.lock.
FROM nvidia/cuda:13.0.3-devel-ubuntu24.04

SHELL ["/bin/bash", "-o", "pipefail", "-c"]

# NVSHMEM's headers, which DeepEP includes, need those of libibverbs. bubblewrap is for the sandbox.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        bubblewrap build-essential ca-certificates git libibverbs-dev python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

RUN python3 -m venv /opt/uv \
    && /opt/uv/bin/pip install --no-cache-dir uv==0.13.15 \
    && ln -s /opt/uv/bin/uv /usr/local/bin/uv

ARG WHEELS=/opt/venv/lib/python3.12/site-packages/nvidia
# The wheels' libraries come before the toolkit's, whose cuBLAS is too old for TransformerEngine.
ENV VIRTUAL_ENV=/opt/venv \
    UV_PROJECT_ENVIRONMENT=/opt/venv \
    UV_PYTHON_DOWNLOADS=never \
    UV_LINK_MODE=copy \
    PATH=/opt/venv/bin:$PATH \
    CUDA_HOME=/usr/local/cuda \
    CUDNN_HOME=$WHEELS/cudnn \
    LD_LIBRARY_PATH=$WHEELS/cu13/lib:$WHEELS/nccl/lib:$LD_LIBRARY_PATH

WORKDIR /opt/rltrain
COPY .python-version pyproject.toml requirements.lock ./
COPY .ci/check-lock .ci/export-lock .ci/

# For flash-attn, as in docs/install.md. The cache does not notice the architectures, so each choice gets its own.
ARG CUDA_ARCHS="80;90"
ARG MAX_JOBS=8
RUN --mount=type=cache,id=rltrain-uv-$CUDA_ARCHS,target=/root/.cache/uv \
    .ci/check-lock \
    && FLASH_ATTN_CUDA_ARCHS="$CUDA_ARCHS" uv sync --no-install-project --no-dev --group test \
        --extra vllm --extra megatron --extra flash-attn --extra linear-attention --extra bitsandbytes --extra wandb \
    && cp requirements.lock /opt/requirements.lock

# DeepEP 2.1.0, for compute capability 9.0. Megatron-Core 0.21's `deepep` dispatcher uses its older `Buffer` interface.
# Its setup.py gives the linker no folder for NCCL or for the driver, of which the toolkit has a stub.
ARG DEEPEP_COMMIT=dd758caf451848bd150e1046af3d0a73e5fff38d
RUN git init /tmp/DeepEP \
    && git -C /tmp/DeepEP fetch --depth 1 https://github.com/deepseek-ai/DeepEP.git "$DEEPEP_COMMIT" \
    && git -C /tmp/DeepEP checkout FETCH_HEAD \
    && git -C /tmp/DeepEP submodule update --init --depth 1 \
    && TORCH_CUDA_ARCH_LIST=9.0 LIBRARY_PATH="$CUDA_HOME/lib64/stubs:$WHEELS/nccl/lib" \
        uv pip install --no-config --no-cache --no-deps --no-build-isolation /tmp/DeepEP \
    && rm -rf /tmp/DeepEP

# Editable, so that a checkout mounted here takes its place.
COPY . .
RUN uv pip install --no-config --no-cache --no-deps --editable . && rltrain --help

# Otherwise `uv run` would sync to the development group.
ENV UV_NO_SYNC=1
CMD ["bash"]
