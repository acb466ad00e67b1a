# A LoRA on text-to-video Latte-1, from captioned clips at 16 x 512 x 512.
model:
  name: maxin-cn/Latte-1
data:
  path: path/to/clips
  frames: 16
  fps: 8
  resolution: 512
out: runs/latte-1-lora
lora:
  rank: 32
optimizer:
  lr: 1.0e-4
train:
  steps: 2000
  batch_size: 4
