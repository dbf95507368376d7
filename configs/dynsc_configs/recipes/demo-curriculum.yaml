# Carries one adapter on the built-in generator from 5 s to 30 s, on a CPU and with no download.
seed: 0
model:
  path: builtin:shapes
video: {height: 64, width: 64, fps: 4}
stages:
  - &first
    kind: nft
    clip_seconds: 5
    updates: 60
    preset: shapes
    prompts:
      train: builtin:shapes-train.txt
      select: builtin:shapes-select.txt
      report: builtin:shapes-report.txt
    groups: 4
    group_size: 8
    micro_batch: 32
    gradient_checkpointing: false
    sampler: {steps: 8}
    optimizer: {learning_rate: 1.0e-3, momentum: 0.6, warmup: 4, cooldown: 0.25}
    objective: {timesteps: 2, skip_noisiest: 3, reference_weight: 0.06, drift_limit: 0.06, old_decay_max: 0}
    evaluation: {average: 0.85, every: 20, select_videos: 128, report_videos: 512, sampler: {steps: 8}}
  - <<: *first
    clip_seconds: 10
    updates: 16
    micro_batch: 8
    optimizer: {learning_rate: 5.0e-4, momentum: 0.6, warmup: 3}
    steering: {baseline_videos: 64}
    evaluation: {average: 0.7, every: 8, select_videos: 64, report_videos: 256, sampler: {steps: 8}}
  - <<: *first
    clip_seconds: 30
    updates: 12
    groups: 2
    micro_batch: 4
    optimizer: {learning_rate: 3.0e-4, momentum: 0.6, warmup: 3}
    steering: {baseline_videos: 32}
    evaluation: {average: 0.7, every: 12, select_videos: 48, report_videos: 100, sampler: {steps: 8}}
