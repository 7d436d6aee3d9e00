# Three agents cover three landmarks. They share a policy, and their critic sees what all of them see.
# uv sync --extra pettingzoo
# rltrain train examples/control/ppo_spread.yaml
env: {id: "pettingzoo:simple_spread_v4"}
model: {central_critic: true}
algorithm: {gamma: 0.9, minibatch_size: 512, entropy_coef: 0.01}
optim: {lr: 1.0e-3}
trainer: {total_env_steps: 100000}
eval: {episodes: 64}
