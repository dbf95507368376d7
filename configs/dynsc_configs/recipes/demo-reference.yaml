# DiffusionNFT's reference schedule on the built-in generator, with the demo's steering and evaluation.
seed: 0
updates: 60
model:
  path: builtin:shapes
video: {height: 64, width: 64, fps: 4}
stages:
  - kind: nft
    clip_seconds: 5
    preset: shapes
    prompts:
      train: builtin:shapes-train.txt
      select: builtin:shapes-select.txt
      report: builtin:shapes-report.txt
    groups: 4
    group_size: 8
    micro_batch: 32
    gradient_checkpointing: false
    sampler: {steps: 10}
    optimizer: {learning_rate: 3.0e-4}
    objective:
      timesteps: 9
      mix: 1
      reference_weight: 1.0e-4
      drift_limit: null
      old_decay_rate: 0.001
      old_decay_max: 0.5
    steering: {memory: 0.4}
    evaluation:
      average: 0.85
      every: 20
      select_videos: 128
      report_videos: 512
      sampler: {steps: 8}
