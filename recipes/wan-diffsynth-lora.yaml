# DiffSynth-Studio's published LoRA setting for Wan 2.1 T2V 1.3B.
model:
  name: Wan-AI/Wan2.1-T2V-1.3B
data:
  path: path/to/metadata.csv
  repeats: 100
  frames: 81
  stride: 1
  resolution: [480, 832]
conditioning:
  text:
    dropout: 0
lora:
  rank: 32
  targets: [q, k, v, o, ffn.0, ffn.2]
objective:
  shift: 5
  weighting: bell
optimizer:
  lr: 1.0e-4
  warmup_steps: 0
  clip_norm: null
train:
  epochs: 5
checkpoint:
  every_epochs: 1
out: runs/wan-diffsynth-lora
