dataset: "ucf101_img"
data_path: "classes/"
frame_data_path: "stills"
frame_data_txt: "stills.txt"
use_image_num: 2
pretrained_model_path: "models/"
pretrained:
results_dir: "./runs/latte"

model: LatteIMG-S/2
num_frames: 4
image_size: 32
frame_interval: 2
learn_sigma: True
extras: 2 # classes
num_classes: 2

learning_rate: 1e-4
clip_max_norm: 0.1
start_clip_iter: 1
local_batch_size: 1
max_train_steps: 2
global_seed: 3407
save_ceph: True
use_compile: False
