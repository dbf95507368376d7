# The paper's curriculum: Wan 2.1 1.3B fine-tuned on driving footage at 5, 10 and 30 s, with DiffusionNFT at each.
# docs/supervised.md describes the dataset layout.
# "paper" marks a value from DynSC-Eval, and "model" one that the checkpoint was trained for.
updates: 75  # paper: the update that its ablation reports
model:
  path: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
  dtype: bfloat16
  negative_prompt: overexposed, blurry, still image, subtitles, painting, low quality, compression artefacts, deformed
video: {height: 480, width: 832, fps: 16}  # model
stages:
  - &sft
    kind: sft
    clip_seconds: 5  # paper
    data: data/driving/5s  # paper: about 100 hours of OpenDV
    footage:
      default_caption: A forward-facing view from a car that drives along a road.
      validation_share: 0.05  # paper: 3,600 clips of 72,000
    updates: 8550  # paper: one epoch of 68,400 clips,
    batch_size: 8  # which makes 8 an update
    micro_batch: 1
    optimizer: {learning_rate: 1.0e-5, warmup: 100}
    checkpoint_every: 250
  - &nft
    kind: nft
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
      sampler: {steps: 40}
  # Each sft stage continues from the previous one, and each nft stage trains a new adapter on the sft stage above it.
  - <<: *sft
    start: sft-5s
    clip_seconds: 10  # paper
    data: data/driving/10s  # paper: 100 more hours
    updates: 4275  # one epoch of them
    checkpoint_every: 100
  - <<: *nft
    clip_seconds: 10  # paper
  - <<: *sft
    start: sft-10s
    clip_seconds: 30  # paper
    data: data/driving/30s  # paper: 200 more hours
    updates: 2850  # one epoch of them
    checkpoint_every: 25
    validation_samples: 16
  - <<: *nft
    clip_seconds: 30  # paper
