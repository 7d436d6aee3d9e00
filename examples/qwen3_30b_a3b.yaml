# Qwen3-30B-A3B on GSM8K with Megatron, DeepEP, FP8 and routing replay, on 8 Hopper GPUs.
model: {path: Qwen/Qwen3-30B-A3B}
chat: {template_args: {enable_thinking: false}}
data: {train: openai/gsm8k, subset: main}
env: {id: gsm8k}
rollout: {tp: 2, fp8: true, routing_replay: true, prompts_per_step: 128, group_size: 8, max_new_tokens: 1024}
algorithm: {loss: gspo, clip: 0.0003, clip_high: 0.0004, aggregation: sequence_mean, minibatch_size: 64}
optim: {lr: 1e-6}
trainer:
  backend: megatron
  workers: 8
  parallel: {tp: 2, pp: 2, ep: 4}
  megatron: {deepep: true, fp8: true}
eval:
  every: 25
  datasets: [{name: gsm8k, path: openai/gsm8k, subset: main}]
run: {save_every: 25, keep: 2}
