"""QLoRA's frozen base, in 4-bit NormalFloat (Dettmers et al., 2023, arXiv:2305.14314), on bitsandbytes' kernels.

The layers are rltrain's own. bitsandbytes' `Linear4bit` keeps its scales outside the module's parameters, where FSDP,
offloading and CUDA graphs would miss them. On a processor with AVX512-BF16 it also repacks its weight at the first
pass without gradients, for a kernel that rounds to bfloat16 and has no backward pass.
"""
