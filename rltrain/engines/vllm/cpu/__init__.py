"""A platform plugin that runs the official vLLM package on a CPU, in plain torch.

The engine, scheduler, prefix cache, LoRA manager and weight reload stay vLLM's own. The package has no CPU kernels, so
`ops`, `sampling` and `paged_attention` stand in for them; those three import no vLLM. The other modules plug them in.
"""
