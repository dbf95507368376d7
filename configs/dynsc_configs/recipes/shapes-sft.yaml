# How the built-in generator is trained, on clean clips only. `make generator` runs it; use a GPU.
updates: 17000
model:
  path: runs/generator/blank
video: {height: 64, width: 64, fps: 4}
stages:
  - kind: sft
    data: builtin:shapes
    clip_seconds: 5
    also_seconds: [10, 5, 30]
    clips: 200000
    batch_size: 512
    optimizer: {learning_rate: 1.5e-3, weight_decay: 0.01, warmup: 300, cooldown: 0.5}
    checkpoint_every: 2000
    gradient_checkpointing: false
    compile: true
