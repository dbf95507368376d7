# LTX-2 on 5 s driving clips, without audio.
# "paper" marks a value from DynSC-Eval, and "model" one that the checkpoint was trained for.
updates: 75  # paper: the update that its ablation reports
model:
  path: Lightricks/LTX-2
  dtype: bfloat16
  negative_prompt: overexposed, blurry, still image, subtitles, painting, low quality, compression artefacts, deformed
video: {height: 512, width: 768, fps: 24}  # model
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
    lora:
      rank: 32  # paper
      alpha: 64  # paper
      # The video stream's attention only. The default targets would also match the unused audio layers.
      targets: [attn1.to_q, attn1.to_k, attn1.to_v, attn1.to_out.0, attn2.to_q, attn2.to_k, attn2.to_v, attn2.to_out.0]
    sampler:
      steps: 12
      guidance: 3  # model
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
      sampler: {steps: 30}
