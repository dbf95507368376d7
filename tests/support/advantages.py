import numpy as np

from dynsc.config.nft import ObjectiveConfig
from dynsc_trainer.nft.advantages import compute_group_advantages


def compute_masked_advantages(rewards, local_advantages=None, **objective):
    """A reward of NaN stands for a failed video, and -inf for one without subjects."""
    rewards = np.array(rewards)
    return compute_group_advantages(
        rewards,
        ObjectiveConfig(**objective),
        failed_mask=np.isnan(rewards),
        no_subject_mask=np.isneginf(rewards),
        local_advantages=local_advantages,
    )
