"""The plan against a trace of the trainer's own update, and against the figures measured on an H100."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

import dynsc_configs
from dynsc.errors import DynscError
from dynsc.generators.kernels import acceleration
from dynsc.generators.lora.adapters import create_lora_policy, get_adapter_weights
from dynsc.runs.recipes import load_recipe
from dynsc_trainer.nft.loss import RolloutGroup, accumulate_gradients
from dynsc_trainer.nft.policies import Policies
from dynsc_trainer.planning import estimate_recipe, validate_recipe
from dynsc_trainer.planning.estimates import H100_BYTES
from dynsc_trainer.planning.published import get_architecture
from tests.support.pipelines import load_tiny_generator
from tests.support.tracing import create_meta_inputs, load_on_meta, save_configs, trace_costs

WAN, SANA, COGVIDEOX = "wan-1.3b-5s", "sana-2b-5s", "cogvideox-5b-i2v-6s"
ONE_TRAINED_TIMESTEP = [
    "updates=2",
    "stages.0.groups=1",
    "stages.0.group_size=2",
    "stages.0.objective={timesteps: 1, old_decay_max: 0.5}",
]
"""Two videos per update. The second update has the old policy's forward, which a trace can't skip."""
NO_TABLES = [f"stages.0.prompts.{key}=absent/{key}.csv" for key in ("train", "select", "report")]


def count_bytes(tensors):
    return sum(tensor.nbytes for tensor in tensors)


def get_sample_cost(recipe, field, gpu_bytes=H100_BYTES):
    """Return the planned training cost of one video at one timestep, in the second update."""
    first, both = (
        getattr(estimate_recipe(each, gpu_bytes).stages[0], field)["training"]
        for each in (recipe.model_copy(update={"updates": 1}), recipe)
    )
    return (both - first) / 2


def trace_training_sample(name, generator, recipe, gpu_bytes=H100_BYTES):
    """Return the FLOPs and peak bytes of training on one video at one timestep."""
    [stage] = recipe.stages
    policies = Policies(generator.transformer, stage.lora, 0, stage.gradient_checkpointing)
    latents, _, conditioning = create_meta_inputs(
        name, generator, recipe.video.get_clip_shape(stage.clip_seconds)
    )
    with trace_costs() as trace, patch.object(acceleration, "_get_memory_bytes", return_value=gpu_bytes):
        accumulate_gradients(
            generator, policies, [RolloutGroup(conditioning, conditioning, latents, torch.ones(1), 0)], stage
        )
    adapter = get_adapter_weights(policies.current_policy).values()
    assert all(weight.grad is not None for weight in adapter)
    weights = count_bytes(generator.transformer.parameters()) + count_bytes(generator.vae.model.parameters())
    return trace.flops, trace.peak + weights + 5 * count_bytes(adapter)  # three policies and two moments


@pytest.fixture(scope="module")
def full_size_wan(tmp_path_factory):
    return load_on_meta("wan", tmp_path_factory.mktemp("wan"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seconds", "frames", "card_gb", "gpu_gb"), [(5, 81, 24, 24), (10, 161, 48, 80), (30, 481, 80, 80)]
)
def test_wan_at_full_size_is_as_planned(full_size_wan, seconds, frames, card_gb, gpu_gb, record_property):
    recipe = load_recipe(WAN, [*ONE_TRAINED_TIMESTEP, f"stages.0.clip_seconds={seconds}"])
    [planned] = estimate_recipe(recipe, gpu_gb * 2**30).stages
    flops, peak = trace_training_sample("wan", full_size_wan, recipe, gpu_gb * 2**30)
    record_property("traced FLOPs and bytes", (flops, peak))
    assert planned.frames == frames
    assert get_sample_cost(recipe, "flops_by_part", gpu_gb * 2**30) == pytest.approx(flops, rel=0.02)
    assert planned.bytes_by_part["training"] == pytest.approx(peak, rel=0.03)
    assert planned.card_gb <= card_gb
    assert max(planned.bytes_by_part.values()) < card_gb * 1e9


@pytest.mark.parametrize(
    ("name", "recipe_name", "change"),
    [
        ("wan", WAN, "stages.0.gradient_checkpointing=false"),
        ("wan-i2v", WAN, "stages.0.objective.reference_weight=0"),
        ("sana", SANA, "stages.0.sampler.guidance=1"),
        ("sana-i2v", SANA, "stages.0.lora.rank=16"),
        ("cogvideox-i2v", COGVIDEOX, "stages.0.sampler.guidance=1"),
    ],
)
@pytest.mark.slow
def test_model_read_from_its_configs_is_as_planned(tmp_path, name, recipe_name, change):
    """At full width and four layers, where the layers at either end, which the plan skips, count for more."""
    generator = load_on_meta(name, tmp_path, num_layers=4)
    tables = NO_TABLES if generator.needs_image else []
    recipe = load_recipe(recipe_name, [*ONE_TRAINED_TIMESTEP, *tables, f"model.path={tmp_path}", change])
    [planned] = estimate_recipe(recipe).stages
    flops, peak = trace_training_sample(name, generator, recipe)
    assert get_sample_cost(recipe, "flops_by_part") == pytest.approx(flops, rel=0.1)
    assert planned.bytes_by_part["training"] == pytest.approx(peak, rel=0.1)


@pytest.mark.parametrize(
    ("name", "recipe_name", "changes"),
    [
        ("wan", WAN, []),
        ("sana", SANA, []),
        ("sana-i2v", SANA, ["model.pipeline=SanaImageToVideoPipeline"]),
        ("cogvideox-i2v", COGVIDEOX, []),
    ],
)
def test_table_of_published_models_agrees_with_their_configs(tmp_path, name, recipe_name, changes):
    published = get_architecture(load_recipe(recipe_name, changes).model)
    loaded = load_tiny_generator(name, save_configs(name, tmp_path)).architecture
    counts = {
        key: pytest.approx(getattr(loaded, key), rel=2e-3)
        for key in ("parameters", "text_encoder_parameters")
    }
    assert published == replace(loaded, **counts)


def test_plan_reproduces_the_figures_measured_on_an_h100():
    """A forward took 0.78 s, decoding 3.31 s and 12.3 GiB, and a trained timestep 4.46 s."""
    changes = ["stages.0.sampler={steps: 10, guidance: 1}", "stages.0.steering.baseline_videos=2"]
    recipe = load_recipe(WAN, ONE_TRAINED_TIMESTEP + changes)
    [stage] = estimate_recipe(recipe, gpu_bytes=24e9).stages
    assert (stage.tokens, stage.forward_flops) == (32_760, pytest.approx(283e12, rel=0.01))
    assert stage.seconds_by_part["rollouts"] == pytest.approx(6 * (10 * 0.78 + 3.31), rel=0.02)
    assert get_sample_cost(recipe, "seconds_by_part", 24e9) == pytest.approx(4.46, rel=0.02)
    assert stage.bytes_by_part["rollouts"] == pytest.approx(12.3 * 2**30, rel=0.02)


def test_each_stage_has_its_own_plan():
    prompts = load_recipe(WAN).stages[0].prompts.model_dump_json()
    stages = (
        "{kind: sft, data: 'builtin:shapes', batch_size: 8, updates: 10},"
        "{kind: sft, data: 'builtin:shapes', batch_size: 8, updates: 10, name: adapter, lora: {rank: 32}},"
        f"{{kind: nft, prompts: {prompts}}}, {{kind: nft, prompts: {prompts}, clip_seconds: 10, updates: 3}}"
    )
    plan = estimate_recipe(load_recipe(WAN, [f"stages=[{stages}]"]))
    full, adapter, short, long = plan.stages
    assert [stage.updates for stage in plan.stages] == [10, 10, 75, 3]
    assert full.peak_bytes > 16 * plan.parameters > adapter.peak_bytes
    assert full.flops > adapter.flops > 10 * 8 * 3 * adapter.forward_flops
    assert long.seconds_by_part.keys() - short.seconds_by_part.keys() == {"recheck at 5 s"}
    assert plan.seconds == pytest.approx(sum(sum(each.seconds_by_part.values()) for each in plan.stages))


@pytest.mark.parametrize(
    ("recipe_name", "change", "cause"),
    [
        (WAN, "stages.0.clip_seconds=5.1", "stage nft-5.1s: .* the nearest is 81, or clip_seconds=5"),
        (WAN, "video.width=830", "nearest is 832"),
        (SANA, "video.height=496", "multiple of 32"),
        (COGVIDEOX, "stages.0.clip_seconds=5", "49 frames of 720x480, or clip_seconds=6"),
        (WAN, "stages.0.prompts.select=builtin:driving-train.txt", "held out"),
        (
            WAN,
            "video={width: 3840, height: 2160, fps: 32}",
            "161 frames of 3840x2160 exceed the reward server's",
        ),
        (COGVIDEOX, "stages.0.sampler.shift=3", "expected sampler.shift=null"),
        (SANA, "model.pipeline=SanaImageToVideoPipeline", "has no image"),
    ],
)
def test_planning_and_training_refuse_the_same_recipes(recipe_name, change, cause):
    for function in (estimate_recipe, validate_recipe):
        with pytest.raises(DynscError, match=cause):
            function(load_recipe(recipe_name, [change]))


def test_image_to_video_is_planned_without_its_tables_and_trained_only_with_them():
    recipe = load_recipe(COGVIDEOX)
    assert len(estimate_recipe(recipe).missing) == 1
    with pytest.raises(DynscError, match=r"columns prompt and image.*stages\.0\.prompts\.train=FILE"):
        validate_recipe(recipe)


def test_footage_is_needed_for_training_and_not_for_planning(tmp_path):
    absent, empty = (
        load_recipe(WAN, [f"stages=[{{kind: sft, data: {data}}}]"])
        for data in (tmp_path / "absent", tmp_path)
    )
    assert estimate_recipe(absent).stages[0].card_gb == 48
    with pytest.raises(DynscError, match=r"give stages\.0\.data=PATH"):
        validate_recipe(absent)
    with pytest.raises(DynscError, match="no videos"):
        estimate_recipe(empty)


def test_missing_input_of_any_stage_is_refused(tmp_path):
    (tmp_path / "table.csv").write_text("video,caption\nabsent.mp4,a bus\n")
    causes = {
        f"start_lora={tmp_path / 'absent.safetensors'}": r"start_lora is .*absent\.safetensors",
        "model.frozen_loras=[{path: absent}]": r"model\.frozen_loras\.0\.path is 'absent'",
        f"stages.4.data={tmp_path / 'table.csv'}": r"1 of the 1 videos .* do not exist.*stages\.4",
    }
    for override, cause in causes.items():
        for function in (estimate_recipe, validate_recipe):
            with pytest.raises(DynscError, match=cause):
                function(load_recipe("wan-1.3b-curriculum", [override]))


@pytest.mark.slow
def test_offloaded_sft_activations_are_as_planned(full_size_wan):
    """Meta tensors can't be copied to the host, so these hooks drop and recreate what it would store."""
    recipe = load_recipe(WAN, ["stages=[{kind: sft, data: 'builtin:shapes', clip_seconds: 30, lora: {}}]"])
    [planned] = estimate_recipe(recipe, 40 * 2**30).stages
    policy = create_lora_policy(full_size_wan.transformer, recipe.stages[0].lora)
    acceleration.enable_checkpointing(policy)
    inputs = create_meta_inputs("wan", full_size_wan, recipe.video.get_clip_shape(30))
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: (tensor.shape, tensor.dtype),
        lambda saved: torch.empty(saved[0], dtype=saved[1], device="meta"),
    )
    with trace_costs() as trace:
        with hooks:
            prediction = full_size_wan.predict(policy, *inputs)
        prediction.sum().backward()
    weight_bytes = count_bytes(policy.parameters()) + count_bytes(full_size_wan.vae.model.parameters())
    moment_bytes = 2 * count_bytes(get_adapter_weights(policy).values())
    assert planned.offloads_activations and planned.fits
    assert planned.peak_bytes == pytest.approx(trace.peak + weight_bytes + moment_bytes, rel=0.05)
    assert not estimate_recipe(recipe).stages[0].offloads_activations


@pytest.mark.parametrize("name", [name for name in dynsc_configs.list_recipes() if name != "shapes-sft"])
def test_shipped_recipe_fits_80_gb_or_141_gb_with_two_experts(name):
    """`shapes-sft` starts from a model that `make generator` builds. A14B's weights alone take 57 GB."""
    recipe = load_recipe(name)
    plan = estimate_recipe(recipe, 141 * 2**30) if "a14b" in name else estimate_recipe(recipe)
    assert plan.fits and plan.gpu_memory_gb == (141 if "a14b" in name else 80)
    assert not any(stage.suggested_overrides for stage in plan.stages)


@pytest.mark.parametrize(
    ("name", "overrides", "gpu_gb", "expected_keys"),
    [
        (WAN, ["stages.0.gradient_checkpointing=false"], 80, ["gradient_checkpointing"]),
        (WAN, ["stages.0.micro_batch=8"], 40, ["micro_batch"]),
        (WAN, ["stages.0.clip_seconds=30"], 48, ["clip_seconds"]),
        ("wan-1.3b-paper", [], 24, ["lora.rank"]),
        ("wan-1.3b-curriculum", [], 48, ["lora.rank", "name", "clip_seconds"]),
    ],
)
def test_suggested_overrides_make_the_recipe_fit(name, overrides, gpu_gb, expected_keys):
    plan = estimate_recipe(load_recipe(name, overrides), gpu_gb * 2**30)
    suggested = [override for stage in plan.stages for override in stage.suggested_overrides]
    assert not plan.fits
    assert [override.split("=")[0].split(".", 2)[2] for override in suggested] == expected_keys
    assert estimate_recipe(load_recipe(name, overrides + suggested), gpu_gb * 2**30).fits


def test_wall_time_is_that_of_the_busiest_gpu():
    recipe = load_recipe(WAN, ["stages.0.steering.baseline_videos=32"])
    single, eight, twelve, many = (
        estimate_recipe(recipe, gpu_count=count).stages[0] for count in (1, 8, 12, 999)
    )
    for stage, videos_per_gpu in ((single, 32), (eight, 4), (twelve, 3), (many, 1)):
        expected = single.seconds_by_part["rollouts"] * videos_per_gpu / 32
        assert stage.wall_seconds_by_part["rollouts"] == pytest.approx(expected)
        assert stage.seconds == single.wall_seconds
    with pytest.raises(DynscError, match="at least 1 GPU"):
        estimate_recipe(recipe, gpu_count=0)


def test_scoring_time_is_given_only_for_measured_presets():
    plan = estimate_recipe(load_recipe(WAN))
    assert plan.scoring_cpu_seconds == pytest.approx(31 * plan.stages[0].scored_videos)
    assert estimate_recipe(load_recipe(WAN, ["stages.0.preset=mine.json"])).scoring_cpu_seconds is None


def test_chunked_stage_has_the_memory_of_one_chunk_and_linear_sampling_cost():
    overrides = [*NO_TABLES, "model.pipeline=SanaImageToVideoPipeline"]
    chunking = "stages.0={clip_seconds: 30, chunk_seconds: 5, objective: {chunks: 2}}"
    single, chunked = (
        estimate_recipe(load_recipe(SANA, overrides + each)).stages[0] for each in ([], [chunking])
    )
    assert (chunked.bytes_by_part, chunked.scored_videos) == (single.bytes_by_part, single.scored_videos)
    assert chunked.scoring_cpu_seconds == pytest.approx(6 * single.scoring_cpu_seconds)
    for part, factor in (("rollouts", 6), ("evaluation", 6), ("training", 2)):
        assert chunked.flops_by_part[part] == pytest.approx(factor * single.flops_by_part[part])


def test_fsdp_divides_the_state_and_context_parallelism_the_activations():
    def plan_stage(*overrides, gpu_count=8):
        stages = "stages=[{kind: sft, data: absent, batch_size: 8, micro_batch: 1}]"
        return estimate_recipe(load_recipe(WAN, [stages, *overrides]), 24 * 2**30, gpu_count).stages[0]

    plain, sharded = plan_stage(), plan_stage("stages.0.fsdp=true")
    assert plain.suggested_overrides == ["stages.0.fsdp=true"] and sharded.fits
    saved_bytes = plain.bytes_by_part["encoding"] - sharded.bytes_by_part["encoding"]
    assert saved_bytes == pytest.approx(1.419e9 * (18 * 7 / 8 - 4 * 3 / 30))
    assert plan_stage("stages.0.fsdp=true", gpu_count=1).bytes_by_part == plain.bytes_by_part

    whole, halved, quartered = (plan_stage(f"stages.0.context_parallel={degree}") for degree in (1, 2, 4))
    peaks = [stage.bytes_by_part["training"] for stage in (whole, halved, quartered)]
    assert peaks[0] - peaks[1] == pytest.approx(2 * (peaks[1] - peaks[2])) and peaks[2] < peaks[1]
    assert quartered.wall_seconds_by_part["training"] == pytest.approx(whole.wall_seconds_by_part["training"])
    with pytest.raises(DynscError, match="context_parallel=4, which must divide --gpus, 2"):
        plan_stage("stages.0.context_parallel=4", gpu_count=2)
