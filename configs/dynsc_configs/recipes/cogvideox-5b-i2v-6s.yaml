# CogVideoX-5b-I2V, image-to-video, on your own first frames.
# The paper started from ReSim, a CogVideoX fine-tuned on driving clips, and this starts from the stock one.
# "paper" marks a value from DynSC-Eval, and "model" one that the checkpoint was trained for.
updates: 75  # paper: the update that its ablation reports
model:
  path: zai-org/CogVideoX-5b-I2V
  dtype: bfloat16
video: {height: 480, width: 720, fps: 8}  # model
stages:
  - kind: nft
    clip_seconds: 6  # model: 49 frames
    preset: detr
    prompts:  # yours: tables with the columns prompt and image, and no image in two of them
      train: first-frames/train.csv
      select: first-frames/select.csv
      report: first-frames/report.csv
    groups: 4  # paper
    group_size: 8  # paper
    lora: {rank: 32, alpha: 64}  # paper, as are its default targets
    sampler:
      steps: 20
      guidance: 6  # model
    optimizer: {learning_rate: 1.0e-4}
    objective:  # all but mix were tuned on the built-in generator
      mix: 0.1
      timesteps: 2
      extremes: 2
      local_credit: 0.7
      drift_limit: 0.06
      old_decay_max: 0
    checkpoint_every: 1
    evaluation:
      average: 0.9  # as DiffusionNFT
      every: 15
      select_videos: 50
      report_videos: 100  # paper
      sampler: {steps: 40}
