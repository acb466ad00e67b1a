job: extension
config:
  name: kite
  process:
    - type: diffusion_trainer
      training_folder: output
      trigger_word: k1te
      network: {type: lora, linear: 2, linear_alpha: 2}
      datasets:
        - folder_path: clips
          resolution: [32]
          num_frames: 5
          do_i2v: true
          flip_y: false
          network_weight: 1
          controls: []
      train:
        steps: 1
        lr: 1e-4
        noise_scheduler: flowmatch
      model:
        name_or_path: models/Wan2.2-TI2V-5B
        arch: wan22_5b
      sample:
        width: 32
        height: 32
        num_frames: 5
        sample_steps: 1
        guidance_scale: 1
        samples:
          - prompt: "[trigger] in the wind"
            ctrl_img: stills/0.png
meta:
  name: "[name]"
