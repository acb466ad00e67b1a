# A LoRA on EasyAnimate V5.1 12B for inpainting, as the original's train_lora.sh sets it.
model:
  name: alibaba-pai/EasyAnimateV5.1-12b-zh-InP-diffusers
data:
  path: path/to/metadata.json
  frames: 49
  stride: 3
  window: random
  resolution: 512 # the original's budget of 49 x 512 x 512 pixels a clip
  image_resolution: 1024
out: runs/easyanimate-v5.1-lora
cache:
  latents: false # a new window in every epoch
lora:
  rank: 128
  alpha: 64
  targets: [all]
optimizer:
  lr: 1.0e-4
  warmup_steps: 0
  weight_decay: 5.0e-3
  eps: 1.0e-10
  clip_norm: 0.05
  clip_initial_ratio: 5
  clip_damp_spikes: true
train:
  epochs: 100
  batch_size: 1
  seed: 42
  precision: bf16
checkpoint:
  every: 100
