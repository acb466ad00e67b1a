# A LoRA on each expert of Wan 2.2 A14B, one after the other.
model:
  name: Wan-AI/Wan2.2-T2V-A14B-Diffusers
  expert: both
data:
  path: path/to/clips
  frames: 49
  resolution: 480
train:
  steps: 1500 # for each expert
out: runs/wan-two-experts
