# A LoRA on MiniMax-H3, with the clips' sound, at 480p. Read the model's licence first.
model:
  name: MiniMaxAI/MiniMax-H3
  quantize: int8
data:
  path: path/to/clips
  max_pixels: 399360
lora:
  rank: 32
optimizer:
  lr: 1.0e-4
train:
  steps: 2000
out: runs/minimax-h3
