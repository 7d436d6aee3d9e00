"""Weight sync: sends the trainer's weights to the engines, and checks that the engines then sample from them.

In reading order: `sync` is what a training loop calls, and `transfer` leads the engines through one sync. In the
trainer's workers, `sender` packs the tensors into `buckets`, which travel by `shared_memory` or by `broadcast`.
`checksums` and `probe` are the checks afterwards.
"""
