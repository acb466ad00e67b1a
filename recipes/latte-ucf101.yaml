# Class-conditional Latte-XL/2 from scratch on UCF-101 at 16 x 256 x 256, as the original trains it.
model:
  name: latte-xl/2
  vae: stabilityai/sd-vae-ft-mse
  config: {num_classes: 101}
data:
  path: path/to/UCF-101 # a folder for each class
  frames: 16
  stride: 3
  window: random
  flip: true
out: runs/latte-ucf101
cache:
  latents: false # a new window and flip in every epoch
conditioning:
  label: {dropout: 0.1}
objective:
  kind: ddpm
  prediction: noise
  learned_variance: true
optimizer:
  lr: 1.0e-4
  warmup_steps: 0
  weight_decay: 0
  clip_norm: 0.1
  clip_start_step: 100000
ema:
  decay: 0.9999
train:
  steps: 1000000
  batch_size: 40 # 5 on each of 8 GPUs
checkpoint:
  every: 10000
validation:
  every: 10000
sampling:
  scheduler: ddpm
  steps: 250
  guidance: 7
