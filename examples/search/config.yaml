# Search and answer, small enough for a laptop. From the repository's root:
#   uv run python -m rltrain.main_ppo examples/search/config.yaml
# docs/environments.md has the settings for your own questions and corpus.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8}
env:
  id: examples/search/questions.py:Questions
  args: {corpus: examples/search/corpus.jsonl, results: 1}
agent: {max_turns: 3}
rollout: {prompts_per_step: 2, group_size: 8, max_new_tokens: 48}
optim: {lr: 5.0e-4}
trainer: {steps: 10}
eval:
  datasets: [{name: heldout}]
