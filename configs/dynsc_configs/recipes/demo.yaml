# Post-trains the built-in generator on a CPU, with no download.
seed: 0
updates: 30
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
    sampler: {steps: 5}
    optimizer: {learning_rate: 3.0e-3, momentum: 0.4, decay_after: 2, cooldown: 0.25}
    objective:
      timesteps: 2
      extremes: 3
      local_credit: 0.7
      skip_noisiest: 3
      reference_weight: 0.15
      drift_limit: 0.06
      old_decay_max: 0
    steering: {memory: 0.4}
    evaluation:
      average: 0.85
      every: 10
      select_videos: 128
      report_videos: 512
      sampler: {steps: 8}
