"""The exchange of tasks and results between the trainer and the rollout workers."""
