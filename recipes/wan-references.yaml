# Wan 2.2 TI2V-5B with three views of one identity, as the multi-view identity trainer arranges them.
model:
  name: Wan-AI/Wan2.2-TI2V-5B-Diffusers
data:
  path: path/to/clips.json # with a references column, or face boxes
  frames: 81
  resolution: [480, 640]
conditioning:
  references:
    views: 3
    positions: later_and_aside
    dropout: 0
    count_weights: [0.1, 0.3, 0.3, 0.3]
lora:
  rank: 128
train:
  steps: 10000
  batch_size: 8
out: runs/wan-references
