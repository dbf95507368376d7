seed: 0
updates: 4
model:
  path: builtin:shapes
  dtype: float32
  negative_prompt: ''
  prompt_suffix: ''
  pipeline: null
start_lora: null
video:
  height: 64
  width: 64
  fps: 4.0
zero: 2
stages:
- name: null
  start: previous
  updates: null
  clip_seconds: 5.0
  optimizer:
    learning_rate: 0.003
    momentum: 0.4
    weight_decay: 0.0001
    max_grad_norm: 1.0
    warmup: 0
    decay_after: 2
    cooldown: 0.25
  checkpoint_every: 2
  gradient_checkpointing: false
  kind: nft
  preset: shapes
  prompts:
    train: builtin:shapes-train.txt
    select: builtin:shapes-select.txt
    report: builtin:shapes-report.txt
  groups: 2
  group_size: 3
  micro_batch: 32
  lag: 0
  sampler:
    steps: 4
    guidance: 2.0
  lora:
    rank: 1
    alpha: 2
    targets:
    - attn1.to_v
  objective:
    mix: 1.0
    reference_weight: 0.15
    drift_limit: null
    advantage_clip: 5.0
    timesteps: 2
    extremes: 3
    local_credit: 0.7
    skip_noisiest: 1
    old_decay_rate: 0.001
    old_decay_max: 0.0
  reward:
    costs:
    - sr
    - mad
    - wfd
    - mrd
    terms: {}
  steering:
    strength: 0.7
    tolerance: 0.02
    memory: 0.4
    persistence: 0.04
    baseline_videos: 6
  evaluation:
    every: 2
    select_videos: 3
    report_videos: 2
    average: 0.85
    patience: null
    sampler:
      steps: 4
      guidance: 1.0
