# Open-Sora-Plan v1.2's launcher setting: every weight of ROPE-L on 93 frames of 480 x 640, one clip on each of 8 GPUs.
model:
  name: LanguageBind/Open-Sora-Plan-v1.2.0/93x480p
  vae_tiling: true
  config: {interpolation_scale_t: 1.0, interpolation_scale_h: 1.0, interpolation_scale_w: 1.0}
data:
  path: path/to/merge_data.txt
  frames: 93
  fps: 24
  resolution: [480, 640]
  window: random
  clean_captions: true
out: runs/opensora-93x480p
lora:
  rank: 0
conditioning:
  text: {dropout: 0.1}
objective:
  kind: ddpm
  prediction: noise
  weighting: min_snr
  snr_gamma: 5.0
  offset_noise: 0.02
optimizer:
  lr: 1.0e-4
  warmup_steps: 0
ema:
  decay: 0.999
train:
  steps: 1000000
  batch_size: 8
  precision: bf16
  recompute: all
checkpoint:
  every: 1000
