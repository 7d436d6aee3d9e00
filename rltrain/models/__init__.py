"""What engines and backends share: loading, LoRA, chat rendering and the forward pass."""
