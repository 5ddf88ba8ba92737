# The setting of "Reinforcing Multi-Turn Reasoning in LLM Agents via Turn-Level Credit Assignment",
# arXiv 2505.11821, version 1. NOT RUN HERE: the config validates, and that is all that is known.
#
#   mtrl train mtrl/search-qa-paper --config examples/paper.yaml --corpus YOUR_WIKIPEDIA
#
# Add --trainer grpo-merged or --trainer grpo for its baselines. Exact match, as published:
#
#                        version 1     version 3 (from third-party notes)
#   MT-GRPO              50%           0.501
#   GRPO, merged         20-30%        0.335
#   GRPO, outcome only   20-30%        0
#
# Version 1 also reports 100% tool execution for MT-GRPO.
#
# Where this differs: the authors' code trains on 7 GPUs and mtrl on one, which must hold 7.6
# billion float32 weights with gradients and Adam's state, some 120 GB before activations
# (--lora-rank 16 needs far less, and a higher rate). Their rate ramps up over 20 steps, their Adam
# has a first beta of 0.9, and their tags are other than mtrl's.
env: mtrl/search-qa-paper
model: Qwen/Qwen2.5-7B
data: mandarjoshi/trivia_qa:rc.nocontext:train
corpus: wikipedia.jsonl  # the authors search KILT's Wikipedia with BM25, and show the best article
options: {top_k: 1}
tool_format: tags  # which the paper's rubric pays for
trainer: mt-grpo-paper
warmup: 0
lora_rank: 0
learning_rate: 1.0e-6
max_grad_norm: 0.1
group_size: 21
tasks_per_step: 16  # 7 GPUs x 12 episodes x 4 accumulation steps
updates_per_step: 1
passes: 2
steps: 150  # 300 updates
kl_coef: 0
max_kl: 1000  # the authors take no step back
turn_coef: 1
max_turn_tokens: 1024
max_episode_tokens: 1024
