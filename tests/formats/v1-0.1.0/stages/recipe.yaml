version: 1
out: /srv/example/v1-0.1.0/stages
model:
  name: /srv/example/v1-0.1.0/models/wan
  revision: null
  variant: null
  transformer: null
  vae: null
  text_encoder: null
  tokenizer: null
  text_encoder_2: null
  tokenizer_2: null
  image_encoder: null
  audio_vae: null
  loras: []
  from_scratch: false
  partial: false
  config: {}
  options: {}
  expert: null
  quantize: null
  text_length: null
  text_encoder_precision: auto
  offload_encoders: false
  vae_precision: fp32
  vae_tiling: auto
  vae_tile_overlap: null
  vae_frames_per_pass: 16
data:
  path: /srv/example/v1-0.1.0/clips
  root: null
  layout: auto
  columns: {}
  encoding: null
  repeats: 1
  video_repeats: 1
  trigger: ''
  trust_manifest: false
  mask_folder: null
  control_folder: null
  prior: false
  more: []
  limit: null
  held_out: 0.0
  seed: 0
  clean_captions: false
  placeholder: '[trigger]'
  frames: 5
  min_frames: 1
  fps: 16.0
  stride: null
  speed: 1.0
  window: first
  short_clips: shorten
  skip_share: 1.0
  flip: false
  crop: center
  resolution: null
  resolutions: null
  image_resolution: null
  max_pixels: 399360
  max_clip_pixels: null
  random_aspect: 0.0
  random_length: 0.0
  mask_outside: 0.0
  audio: true
  workers: 2
  allow_changes: false
cache:
  dir: /srv/example/cache
  latents: true
  variants: 1
conditioning:
  text:
    dropout: 0.1
  label: null
  first_frame: null
  inpaint: null
  clip_image: null
  control_video: null
  shots: null
  references: null
  stills: null
lora:
  kind: lora
  rank: 2
  alpha: 3.0
  factor: null
  targets:
  - attn1
  text_encoder: false
  init_from: null
objective:
  kind: flow
  options: {}
  prediction: velocity
  shift: 5.0
  time_density: uniform
  logit_mean: 0.0
  logit_std: 1.0
  mode_scale: 1.29
  time_range:
  - 0.0
  - 1.0
  stratify: false
  weighting: none
  snr_gamma: 5.0
  offset_noise: 0.0
  input_perturbation: 0.0
  shared_noise: 0.0
  motion_weight: 0.0
  outlier_cut: null
  audio_weight: 1.0
  timesteps: 1000
  beta_schedule: linear
  beta_range:
  - 0.0001
  - 0.02
  zero_terminal_snr: false
  learned_variance: false
losses:
  preservation: null
  guidance: null
optimizer:
  name: adamw
  lr: 0.05
  text_encoder_lr: null
  scale_lr: none
  betas:
  - 0.9
  - 0.999
  beta3: null
  eps: 1.0e-08
  weight_decay: 0.01
  text_encoder_weight_decay: null
  decouple: true
  bias_correction: true
  safeguard_warmup: true
  schedule: constant
  warmup_steps: 0
  decay_steps: null
  further_decays: []
  final_lr_ratio: 0.0
  cycles: 1
  power: 1.0
  clip_norm: 1.0
  clip_start_step: 0
  clip_initial_ratio: 1.0
  clip_decay_steps: 1000
  clip_damp_spikes: false
ema:
  decay: 0.0
  start_step: 0
  warmup: true
  on_host: false
train:
  steps: 2
  epochs: null
  batch_size: 2
  seed: 0
  weights:
  - all
  start_from: null
  start_with_optimizer: false
  device: auto
  precision: fp32
  compile: auto
  matmul: auto
  attention: auto
  tf32: true
  memory_gib: null
  host_memory_gib: null
  recompute: auto
  recompute_blocks: auto
  slice_tokens: auto
  swap_blocks: auto
  micro_batch_tokens: auto
  max_minutes: null
  profile_steps: null
stages:
- steps: 1
  data:
    frames: 1
    resolution: 48
  cache: {}
  objective: {}
  optimizer: {}
  train:
    batch_size: 3
- steps: 2
  data:
    frames: 9
  cache: {}
  objective: {}
  optimizer:
    lr: 0.02
  train: {}
- steps: 1
  data: {}
  cache: {}
  objective: {}
  optimizer: {}
  train: {}
checkpoint:
  every: 250
  every_epochs: null
  every_minutes: 30.0
  keep: 3
  background: true
parallel:
  shard: 1
  sequence: 1
  keep_gathered: false
  offload_optimizer: false
  timeout_minutes: 30.0
sampling:
  steps: 50
  guidance: 5.0
  reference_guidance: null
  audio_guidance: null
  modality_guidance: 1.0
  stg: 0.0
  stg_blocks:
  - 28
  guidance_rescale: 0.0
  negative_prompt: 色调艳丽，过曝，静态，细节模糊不清，字幕，风格，作品，画作，画面，静止，整体发灰，最差质量，低质量，JPEG压缩残留，丑陋的，残缺的，多余的手指，画得不好的手部，画得不好的脸部，畸形的，毁容的，形态畸形的肢体，手指融合，静止不动的画面，杂乱的背景，三条腿，背景人很多，倒着走
  scheduler: auto
  shift: null
  frames: 5
  height: 32
  width: 32
  fps: 16.0
validation:
  prompts: []
  items: []
  held_out: 0
  every: 250
  every_epochs: null
  steps: 20
  seed: 0
  score: null
  best: loss
tracking:
  trackers: []
  project: reeltrain
  dir: null
  every: 1
  layer_norms_every: null
hub:
  repo: null
  private: true
