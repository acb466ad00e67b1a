train_args:
  local_model_path: models
  output_path: runs/views
  batch_size: 1
  seed: 7
  save_steps: 100
  zero_face_ratio: 0.2
  split_rope: true
  split1: false
  split2: true
  debug_infer: true
  debug_infer_indices: [0]
  debug_infer_steps: 1
  debug_infer_cfg_scale: 2.5
  debug_infer_cfg_scale_face: 4.0
dataset_args:
  base_path: faces.jsonl
  num_frames: 5
  height: 32
  width: 32
  ref_num: 2
