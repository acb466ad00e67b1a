# A LoRA on Wan 2.1 T2V 1.3B, from a folder of captioned clips.
model:
  name: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
data:
  path: path/to/clips
  frames: 49
  fps: 16
  resolution: 480
lora:
  rank: 32
optimizer:
  lr: 1.0e-4
train:
  steps: 2000
out: runs/wan-1.3b-lora
