# PPO on Qwen3-4B with Megatron, on 4 GPUs. The policy, the critic and the reference are colocated on them.
model: {path: Qwen/Qwen3-4B}
chat: {template_args: {enable_thinking: false}}
data: {train: openai/gsm8k, subset: main}
env: {id: gsm8k}
rollout: {prompts_per_step: 256, group_size: 1, max_new_tokens: 1024}
algorithm:
  advantage: gae
  minibatch_size: 64
  kl: {coef: 0.001, in: reward, estimator: k1}
critic: {lr: 1.0e-5, warmup_steps: 2}
trainer:
  backend: megatron
  workers: 4
  parallel: {tp: 2, pp: 2}
eval:
  every: 25
  datasets: [{name: gsm8k, path: openai/gsm8k, subset: main}]
