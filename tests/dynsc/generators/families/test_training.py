import pytest
import torch

from dynsc.config.stage import VideoSize
from dynsc.generators.lora.adapters import get_adapter_weights
from dynsc_trainer.nft.local_advantages import LatentGrid
from dynsc_trainer.nft.loss import RolloutGroup, accumulate_gradients
from dynsc_trainer.nft.policies import Policies
from tests.support.footage import write_footage_directory
from tests.support.learning import STAGE, run_short_training
from tests.support.pipelines import ALL_PIPELINES, PIPELINES, SHAPE, load_tiny_generator, prepare_pipeline
from tests.support.runs import read_log_rows
from tests.support.sft import create_sft_recipe, run_sft

OTHER_NAMES = [name for name in ALL_PIPELINES if name not in PIPELINES]
"""The trainer's own sft test covers PIPELINES."""


@pytest.mark.parametrize(
    ("name", "sign"), [*((name, 1) for name in ALL_PIPELINES), *((name, -1) for name in PIPELINES)]
)
@pytest.mark.slow
def test_short_training_increases_reward_and_base_is_unchanged(name, sign):
    generator, tiny = load_tiny_generator(name), ALL_PIPELINES[name]
    lora = STAGE.lora.model_copy(update={"targets": tiny.adapter.targets})
    before, after = run_short_training(
        generator, sign, 6 if name in PIPELINES else 4, shape=tiny.shape, lora=lora
    )
    assert (after > before).all()
    assert after.mean() - before.mean() > 2 * before.std()
    stored = load_tiny_generator(name).transformer.state_dict()
    assert all(weight.equal(stored[key]) for key, weight in generator.transformer.state_dict().items())


@pytest.mark.parametrize("name", PIPELINES)
def test_uniform_local_advantages_equal_per_video_advantages(name):
    generator, *inputs = prepare_pipeline(name)
    geometry, advantages_by_video = generator.architecture.geometry, torch.tensor([1.0, -1.0])
    latents = torch.randn(2, *geometry.get_latent_shape(SHAPE), generator=torch.Generator().manual_seed(0))
    ones = 1 + LatentGrid.from_geometry(geometry, SHAPE).compute_heatmap(torch.empty(0, 6), 1.0)

    def compute_gradients(advantages):
        policies = Policies(generator.transformer, STAGE.lora, 0, gradient_checkpointing=False)
        accumulate_gradients(generator, policies, [RolloutGroup(*inputs, latents, advantages, seed=0)], STAGE)
        return [weight.grad for weight in get_adapter_weights(policies.current_policy).values()]

    torch.testing.assert_close(
        compute_gradients(advantages_by_video.view(2, 1, 1, 1, 1) * ones),
        compute_gradients(advantages_by_video),
    )


@pytest.mark.parametrize("name", OTHER_NAMES)
@pytest.mark.slow
def test_sft_decreases_the_validation_loss(name, tmp_path):
    tiny, footage = ALL_PIPELINES[name], write_footage_directory(tmp_path / "footage", frames=72, rate=24)
    seconds = (tiny.shape.frames - 1) / tiny.shape.fps
    recipe = create_sft_recipe(footage, name, 2, lora=tiny.adapter, batch_size=2, clip_seconds=seconds)
    video = VideoSize(height=tiny.shape.height, width=tiny.shape.width, fps=tiny.shape.fps)
    run = run_sft(recipe.model_copy(update={"video": video}), tmp_path / "run")
    first, last = read_log_rows(run)
    assert last["validation_loss"] < first["initial_validation_loss"] and run.adapter.exists()
