# A LoRA on Wan 2.1 Fun control 1.3B, from clips that each have a control video of the same name.
model:
  name: alibaba-pai/Wan2.1-Fun-V1.1-1.3B-Control
data:
  path: path/to/clips
  control_folder: path/to/depth # or a control column; a reference is optional
  frames: 49
  resolution: 480
lora:
  rank: 32
optimizer:
  lr: 1.0e-4
train:
  steps: 2000
out: runs/wan-fun-control
