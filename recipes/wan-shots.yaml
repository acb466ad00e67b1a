# A LoRA that teaches Wan 2.1 T2V 1.3B to cut between shots, each with its own caption.
model:
  name: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
data:
  path: path/to/clips.json # with a shots column
  frames: 81
  resolution: 480
conditioning:
  shots: true
lora:
  rank: 64
train:
  steps: 5000
  batch_size: 4
out: runs/wan-shots
