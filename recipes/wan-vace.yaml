# A LoRA on the side branch of Wan 2.1 VACE 1.3B, from clips that each have a control video of the same name.
model:
  name: Wan-AI/Wan2.1-VACE-1.3B-diffusers
data:
  path: path/to/clips
  control_folder: path/to/depth # or a control column; masks and references are optional
  frames: 49
  resolution: 480
lora:
  rank: 32
optimizer:
  lr: 1.0e-4
train:
  steps: 2000
out: runs/wan-vace
