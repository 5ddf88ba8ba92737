# The keys that the scripts beside this file share. None of them has been run on a GPU.
env: mtrl/search-qa
model: Qwen/Qwen2.5-7B-Instruct
steps: 200
tasks_per_step: 64
group_size: 8
sft_batch_size: 16
max_turn_tokens: 512
gradient_checkpointing: true
checkpoint_seconds: 600
