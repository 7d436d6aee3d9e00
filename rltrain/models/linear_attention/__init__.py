"""The gated delta rule of Qwen3.5 and Qwen3-Next, over a packed row."""
