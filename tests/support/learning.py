"""A few of the trainer's own updates on an easy reward: the mean of a rollout's latent.

Brightness would not be easy here, since a random Wan VAE gives every latent nearly the same.
"""

from dynsc.config.model import AdapterConfig, SamplerConfig
from dynsc.config.nft import NftStage, ObjectiveConfig, PromptFiles
from dynsc.config.stage import OptimizerConfig
from dynsc.generators.protocol import stack_conditioning
from dynsc_trainer.nft.advantages import compute_group_advantages
from dynsc_trainer.nft.loss import RolloutGroup, accumulate_gradients
from dynsc_trainer.nft.policies import Policies
from dynsc_trainer.optimizer import OptimizerWrapper
from tests.support.pipelines import SHAPE, encode_conditioning

STAGE = NftStage(
    kind="nft",
    prompts=PromptFiles(train="", select="", report=""),
    micro_batch=8,
    sampler=SamplerConfig(steps=2, guidance=1.5),
    lora=AdapterConfig(rank=4, alpha=16),
    objective=ObjectiveConfig(timesteps=1, drift_limit=None),
    optimizer=OptimizerConfig(learning_rate=3e-2, momentum=0.5),
)


def run_short_training(generator, sign=1, updates=6, shape=SHAPE, lora=STAGE.lora):
    """Return the rewards of held-out seeds before and after training."""
    inputs, group_size = encode_conditioning(generator, shape=shape), STAGE.group_size
    policies = Policies(generator.transformer, lora, 0, STAGE.gradient_checkpointing)
    optimizer = OptimizerWrapper(policies.current_policy, STAGE.optimizer, updates)

    def sample_rollouts(policy, group_index):
        batches = [stack_conditioning([each] * group_size) for each in inputs]
        seeds = range(group_index * group_size, (group_index + 1) * group_size)
        latents = generator.sample(policy, *batches, seeds, shape, STAGE.sampler)
        return latents, sign * generator.select_generated_frames(latents).flatten(1).mean(1).cpu().numpy()

    for update in range(1, updates + 1):
        latents, rewards = sample_rollouts(policies.old_policy, update)
        members, advantages = compute_group_advantages(rewards)
        accumulate_gradients(
            generator, policies, [RolloutGroup(*inputs, latents[members], advantages, update)], STAGE
        )
        optimizer.step()
        policies.update_old_policy(0)
    return [sample_rollouts(policy, 0)[1] for policy in (policies.reference_policy, policies.current_policy)]
