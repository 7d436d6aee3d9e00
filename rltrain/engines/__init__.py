"""Engines, which turn token ids into sampled token ids.

A request goes from the `pool` to the `client` of one `server` in another process, which samples with `vllm` or with
the `torch` engine. A run on one device calls the torch engine directly.
"""
