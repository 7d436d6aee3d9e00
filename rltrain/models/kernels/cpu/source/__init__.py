"""The kernels' code, and its compilation. Only this package imports Numba, and only when nothing is cached.

A kernel does tasks `begin` to `end` of a job that threads divide. It takes pointers and numbers, checks nothing and
allocates nothing. It must be unable to raise, which rules out even a `range` with a variable step. Each result is
summed in an order that depends only on its own inputs, so neither other rows nor the number of threads changes it.
"""
