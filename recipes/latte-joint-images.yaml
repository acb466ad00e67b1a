# Class-conditional Latte-XL/2 from scratch, with eight stills beside each clip of 16 frames.
model:
  name: latte-xl/2
  config: {num_classes: 101}
data:
  path: path/to/UCF-101 # a folder for each class
  more:
    - path: path/to/UCF-101-stills # images, in the same class folders
  flip: true
conditioning:
  stills: {count: 8}
cache:
  latents: false
train:
  steps: 1000000
  batch_size: 32
out: runs/latte-joint-images
