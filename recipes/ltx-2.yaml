# A LoRA on LTX-2, with the clips' sound, in Lightricks' setting. For 2.3 or 2.5, name that version's diffusers folder.
model:
  name: Lightricks/LTX-2
  quantize: int8
data:
  path: path/to/clips
conditioning:
  first_frame:
    dropout: 0.5  # so that it serves text to video and image to video
lora:
  rank: 32
optimizer:
  lr: 1.0e-4
  schedule: linear
train:
  steps: 2000
out: runs/ltx-2
