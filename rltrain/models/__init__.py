"""Hugging Face models, as engines and backends share them: loading, LoRA, chat rendering and the forward pass."""
