"""Forward passes that add a token at a time: the KV cache, the decoders that use it, and their CUDA graphs."""
