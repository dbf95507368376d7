# Wan 2.2 TI2V-5B on 5 s driving clips.
# For image-to-video, set model.pipeline=WanImageToVideoPipeline and give prompt tables with images.
# "paper" marks a value from DynSC-Eval, and "model" one that the checkpoint was trained for.
updates: 75  # paper: the update that its ablation reports
model:
  path: Wan-AI/Wan2.2-TI2V-5B-Diffusers
  dtype: bfloat16
  negative_prompt: overexposed, blurry, still image, subtitles, painting, low quality, compression artefacts, deformed
video: {height: 704, width: 1280, fps: 24}  # model
stages:
  - kind: nft
    clip_seconds: 5  # paper
    preset: detr
    prompts:
      train: builtin:driving-train.txt
      select: builtin:driving-select.txt
      report: builtin:driving-report.txt
    groups: 4  # paper
    group_size: 8  # paper
    lora: {rank: 32, alpha: 64}  # paper, as are its default targets
    sampler:
      steps: 12
      guidance: 5  # model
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
      sampler: {steps: 50}
