"""Loading checkpoints, validating shapes, schedulers, and conditioning."""

import json
import shutil
import weakref

import diffusers
import httpx2
import pytest
import torch
from huggingface_hub.errors import RemoteEntryNotFoundError
from safetensors.torch import load, save_file

from dynsc.config.model import SamplerConfig
from dynsc.errors import DynscError
from dynsc.generators import pipeline_loader
from tests.support.pipelines import (
    FLOW,
    NEGATIVE,
    PIPELINES,
    SHAPE,
    V_PREDICTION,
    create_first_frame,
    encode_conditioning,
    get_tiny_model_directory,
    load_stock_pipeline,
    load_tiny_generator,
    prepare_pipeline,
    sample_stock_pipeline,
)

SAMPLER = SamplerConfig(steps=4, guidance=3)


def sample_latents(generator, shape=SHAPE):
    return generator.sample(
        generator.transformer, *encode_conditioning(generator, 1, shape), [7], shape, SAMPLER
    )


def copy_with_config_changes(name, directory, file, **changes):
    path = shutil.copytree(get_tiny_model_directory(name), directory / "model") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return directory / "model"


@pytest.mark.parametrize(
    ("name", "file", "changes", "cause"),
    [
        ("wan", "model_index.json", {"_class_name": "LTXPipeline"}, "LTXPipeline"),
        ("wan", "model_index.json", {"boundary_ratio": 0.9}, "no transformer_2"),
        ("wan-a14b", "model_index.json", {"expand_timesteps": True}, "both boundary_ratio and expand"),
        ("wan-a14b", "transformer_2/config.json", {"num_layers": 3}, "differ in num_layers: 2 and 3"),
        ("wan-a14b", "model_index.json", {"_class_name": "WanImageToVideoPipeline"}, "not have the transf"),
        ("wan-ti2v", "model_index.json", {"expand_timesteps": False}, "expected expand_timesteps=true"),
        ("wan", "model_index.json", {"_class_name": "WanImageToVideoPipeline"}, "not have the transformer"),
        ("wan", "model_index.json", {"scheduler": [None, None]}, "no scheduler"),
        ("wan", "model_index.json", {"scheduler": ["theirs", "OddScheduler"]}, "OddScheduler"),
        ("ltx2", "transformer/config.json", {"gated_attn": True}, "LTX-2.3 and later"),
        ("ltx2", "vae/config.json", {"timestep_conditioning": True}, "timestep_conditioning"),
        ("ltx2", "model_index.json", {"_class_name": "LTX2ImageToVideoPipeline"}, "LTX2ImageToVideoPipeline"),
        ("hunyuan", "transformer/config.json", {"use_meanflow": True}, "step-distilled"),
        ("hunyuan", "transformer/config.json", {"in_channels": 14}, "Super-resolution"),
        ("hunyuan", "guider/guider_config.json", {"guidance_rescale": 0.7}, "guidance_rescale=0.7"),
        (
            "hunyuan",
            "scheduler/scheduler_config.json",
            {"use_dynamic_shifting": True},
            "use_dynamic_shifting",
        ),
        ("cosmos-i2v", "transformer/config.json", {"img_context_dim_in": 8}, "Cosmos-Transfer2.5"),
        ("wan-i2v", "transformer/config.json", {"pos_embed_seq_len": 514}, "a last frame"),
        ("sana", "model_index.json", {"vae": ["diffusers", "AutoencoderKLLTX2Video"]}, "LTX2Video"),
        ("sana", "scheduler/scheduler_config.json", {"prediction_type": "epsilon"}, "flow matching"),
        ("cogvideox", "transformer/config.json", {"patch_size_t": 2}, "CogVideoX 1.5"),
        ("cogvideox", "scheduler/scheduler_config.json", {"prediction_type": "epsilon"}, "epsilon"),
    ],
)
@pytest.mark.slow
def test_unsupported_checkpoint_is_refused_by_name(tmp_path, name, file, changes, cause):
    with pytest.raises(DynscError, match=cause):
        load_tiny_generator(name, copy_with_config_changes(name, tmp_path, file, **changes))


def test_missing_weights_are_a_clear_error(tmp_path):
    directory = copy_with_config_changes("sana", tmp_path, "model_index.json")
    (directory / "transformer" / "diffusion_pytorch_model.safetensors").unlink()
    with pytest.raises(DynscError, match="can't open model"):
        sample_latents(load_tiny_generator("sana", directory))


def edit_weights(name, directory, component, edit):
    model_directory = copy_with_config_changes(name, directory, "model_index.json")
    [path] = (model_directory / component).glob("*.safetensors")
    save_file(edit(load(path.read_bytes())), path, {"format": "pt"})
    return model_directory


@pytest.mark.parametrize(
    ("name", "component", "key"),
    [
        ("wan", "text_encoder", "shared.weight"),
        ("wan", "text_encoder", "encoder.final_layer_norm.weight"),
        ("wan", "transformer", "proj_out.bias"),
        ("wan", "vae", "decoder.conv_out.weight"),
        ("wan-i2v", "image_encoder", "patch_embedding.weight"),
        ("sana", "text_encoder", "embed_tokens.weight"),
        ("cogvideox", "text_encoder", "shared.weight"),
    ],
)
def test_missing_tensor_error_names_the_component(tmp_path, name, component, key):
    directory = edit_weights(
        name, tmp_path, component, lambda tensors: {k: v for k, v in tensors.items() if not k.endswith(key)}
    )
    generator = load_tiny_generator(name, directory)
    with pytest.raises(DynscError, match=rf"lacks \d of its {component}'s tensors"):
        generator.decode(sample_latents(generator))


@pytest.mark.parametrize("component", ["text_encoder", "transformer"])
def test_tensors_of_another_shape_are_an_error(tmp_path, component):
    directory = edit_weights(
        "wan", tmp_path, component, lambda tensors: {k: v[:1].clone() for k, v in tensors.items()}
    )
    with pytest.raises(DynscError, match="can't open model"):
        sample_latents(load_tiny_generator("wan", directory))


@pytest.mark.parametrize("stored_key", ["shared.weight", "encoder.embed_tokens.weight"])
@pytest.mark.slow
def test_tied_embedding_loads_under_either_name(tmp_path, stored_key):
    directory = edit_weights(
        "wan", tmp_path, "text_encoder", lambda tensors: tensors | {stored_key: tensors.pop("shared.weight")}
    )
    config_path = directory / "text_encoder" / "config.json"
    # As in Wan's published config.
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"tie_word_embeddings": False}))
    prompt, negative = encode_conditioning(load_tiny_generator("wan", directory))
    assert prompt["text"].equal(prepare_pipeline("wan")[1]["text"])
    assert not prompt["text"][0, 0].equal(negative["text"][0, 0])


@pytest.mark.parametrize("path", ["", "weights.safetensors"])
def test_original_checkpoint_is_refused_with_the_expected_layout(tmp_path, path):
    save_file({"blocks.0.self_attn.q.weight": torch.zeros(2, 2)}, tmp_path / "weights.safetensors")
    with pytest.raises(DynscError, match="is not a diffusers pipeline: expected a directory with"):
        load_tiny_generator("wan", tmp_path / path)


def test_hub_repository_without_a_model_index_gets_the_same_error(monkeypatch):
    def raise_not_found(*arguments, **options):
        response = httpx2.Response(404, request=httpx2.Request("GET", "http://hub.test"))
        raise RemoteEntryNotFoundError("no model_index.json", response=response)

    monkeypatch.setattr("diffusers.configuration_utils.hf_hub_download", raise_not_found)
    with pytest.raises(DynscError, match="is not a diffusers pipeline"):
        load_tiny_generator("wan", "owner/original")


@pytest.mark.parametrize(("name", "token_limit"), [("wan", 512), ("sana", 300), ("cogvideox", 226)])
@pytest.mark.slow
def test_truncated_prompts_get_one_warning(name, token_limit, capsys):
    generator = prepare_pipeline(name)[0]
    list(generator.encode_prompts(["cat " * (token_limit - 2)]))
    assert "warning" not in capsys.readouterr().err
    list(generator.encode_prompts(["cat " * (token_limit + 1)] * 2))
    assert capsys.readouterr().err.count(f"truncates prompts to {token_limit} tokens") == 1


@pytest.mark.parametrize(
    ("name", "change", "nearest"),
    [
        ("wan", {"frames": 5001}, "up to 4093, not 5001; the nearest is 4093"),
        ("wan", {"frames": 80}, "nearest is 81"),
        ("wan", {"width": 830}, "nearest is 832"),
        ("wan", {"frames": 1}, "nearest is 5"),
        ("ltx2", {}, "expected fps=24, got 8"),
        ("ltx2", {"fps": 24, "frames": 13}, "8k . 1 frames"),
        ("sana", {"height": 472}, "nearest is 480"),
        ("cogvideox", {"frames": 47}, "nearest is 49"),
        ("cogvideox", {"frames": 13}, "8k . 1 frames"),
        ("cogvideox-i2v", {"frames": 17}, "nearest is 9 frames of 64x32, or clip_seconds=1"),
    ],
)
def test_each_family_names_the_nearest_shape(name, change, nearest):
    with pytest.raises(DynscError, match=nearest):
        load_tiny_generator(name).validate_shape(SHAPE.model_copy(update=change))


@pytest.mark.parametrize(
    ("name", "scheduler"),
    [
        ("wan", diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0)),
        ("sana-i2v", diffusers.FlowMatchEulerDiscreteScheduler(shift=8.0)),
        ("sana", diffusers.DPMSolverMultistepScheduler(**FLOW, algorithm_type="sde-dpmsolver++")),
        ("cogvideox", diffusers.CogVideoXDPMScheduler(**V_PREDICTION)),
    ],
)
@pytest.mark.slow
def test_other_schedulers_and_shapes_match_the_stock_pipeline(tmp_path, name, scheduler):
    directory = PIPELINES[name].save(tmp_path, scheduler=scheduler)
    shape = SHAPE.model_copy(update={"frames": 17, "height": 64, "width": 32})
    stock = sample_stock_pipeline(load_stock_pipeline(name, directory), 7, SAMPLER, shape=shape)
    torch.testing.assert_close(
        sample_latents(load_tiny_generator(name, directory), shape), stock, atol=2e-5, rtol=0
    )


def test_timesteps_use_the_checkpoint_shift():
    timesteps = load_tiny_generator("wan").get_timesteps(3).tolist()
    assert timesteps == pytest.approx([1, 6 / 7, 3 / 5], abs=2e-3)  # 1, 2/3 and 1/3, shifted by 3


@pytest.mark.parametrize(
    ("name", "create_scheduler"),
    [
        ("wan", lambda shift: diffusers.UniPCMultistepScheduler(**FLOW, flow_shift=shift)),
        ("wan", lambda shift: diffusers.FlowMatchEulerDiscreteScheduler(shift=shift)),
        ("sana", lambda shift: diffusers.DPMSolverMultistepScheduler(**FLOW, flow_shift=shift)),
    ],
)
@pytest.mark.slow
def test_sampler_shift_equals_a_checkpoint_with_that_shift(tmp_path, name, create_scheduler):
    generator = load_tiny_generator(name, PIPELINES[name].save(tmp_path, scheduler=create_scheduler(1.0)))
    inputs, sampler = encode_conditioning(generator), SAMPLER.model_copy(update={"shift": 7.0})
    stock = load_stock_pipeline(name, tmp_path)
    stock.scheduler = create_scheduler(7.0)
    latents = generator.sample(generator.transformer, *inputs, [7], SHAPE, sampler)
    torch.testing.assert_close(latents, sample_stock_pipeline(stock, 7, sampler), atol=2e-5, rtol=0)
    torch.testing.assert_close(generator.get_timesteps(4, 7.0), stock.scheduler.timesteps / 1000)
    assert (generator.resolve_shift(None), generator.resolve_shift(7.0)) == (1, 7)
    assert generator.get_timesteps(4)[-1] < generator.get_timesteps(4, 7.0)[-1]


def test_shift_that_the_scheduler_would_ignore_is_refused(tmp_path):
    karras = copy_with_config_changes(
        "wan", tmp_path, "scheduler/scheduler_config.json", use_karras_sigmas=True
    )
    for generator in (
        load_tiny_generator("cogvideox"),
        load_tiny_generator("ltx2"),
        load_tiny_generator("wan", karras),
    ):
        assert generator.resolve_shift(None) is None
        with pytest.raises(DynscError, match=r"expected sampler\.shift=null, got 5"):
            generator.get_timesteps(4, 5.0)


@pytest.mark.slow
def test_one_sana_checkpoint_serves_both_pipelines():
    generator = load_tiny_generator("sana", pipeline="SanaImageToVideoPipeline")
    assert sample_latents(generator).equal(sample_latents(load_tiny_generator("sana-i2v")))


def test_sana_first_frame_is_excluded_from_noising_and_loss():
    sana = load_tiny_generator("sana-i2v")
    conditioning, _ = encode_conditioning(sana)
    x_t, t = torch.randn(1, 16, 3, 4, 8, generator=torch.Generator().manual_seed(0)), torch.tensor([0.7])
    other = torch.cat([x_t[:, :, :1] + 5, x_t[:, :, 1:]], dim=2)
    assert sana.predict(sana.transformer, x_t, t, conditioning).equal(
        sana.predict(sana.transformer, other, t, conditioning)
    )
    assert sana.select_generated_frames(x_t).equal(x_t[:, :, 1:])


def test_prompt_suffix_skips_the_negative_prompt():
    suffixed = load_tiny_generator("wan", prompt_suffix=" runs").encode_prompts(["a cat", NEGATIVE])
    plain = load_tiny_generator("wan").encode_prompts(["a cat runs", NEGATIVE])
    torch.testing.assert_close(list(suffixed), list(plain), atol=0, rtol=0)


def test_only_image_to_video_models_take_and_require_images():
    with pytest.raises(DynscError, match="takes no images"):
        load_tiny_generator("cogvideox").encode_images([create_first_frame()], SHAPE)
    generator = load_tiny_generator("cogvideox-i2v")
    [text] = generator.encode_prompts(["a cat"])
    with pytest.raises(DynscError, match="needs an image"):
        generator.sample(generator.transformer, text, text, [0], SHAPE, SAMPLER)


@pytest.mark.parametrize("name", ["wan-i2v", "sana", "cogvideox"])
@pytest.mark.slow
def test_encoders_are_released_and_offloading_preserves_output(name, monkeypatch):
    generator, move_encoder, encoders = load_tiny_generator(name), pipeline_loader._move_encoder, []

    def record_encoder(encoder, device):
        encoders.append(weakref.ref(encoder))
        move_encoder(encoder, device)

    monkeypatch.setattr(pipeline_loader, "_move_encoder", record_encoder)
    resident = encode_conditioning(generator)
    monkeypatch.setattr(pipeline_loader, "_get_free_bytes", lambda device: 0)
    torch.testing.assert_close(encode_conditioning(generator), resident, atol=0, rtol=0)
    assert [encoder() for encoder in encoders] == [None] * 2 * (1 + generator.needs_image)


@pytest.mark.parametrize(("guidance_interval", "forward_count"), [(1, 8), (2, 6), (3, 6), (4, 5)])
def test_guidance_interval_skips_negative_forwards_and_reuses_their_difference(
    guidance_interval, forward_count
):
    generator, *inputs = prepare_pipeline("wan")
    calls = []

    def run_policy(x_t, timesteps, text, *_, **__):
        """The difference between two prompts' predictions is constant, so reusing it is exact."""
        calls.append(timesteps)
        return [x_t * 0.5 + text[0, 0, 0]]

    latents = generator.sample(run_policy, *inputs, [7], SHAPE, SAMPLER, guidance_interval)
    assert len(calls) == forward_count
    expected = generator.sample(run_policy, *inputs, [7], SHAPE, SAMPLER)
    torch.testing.assert_close(latents, expected, atol=0 if guidance_interval == 1 else 1e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "steps", "guidance"), [("wan", 50, 5), ("hunyuan", 50, 6), ("cosmos-i2v", 36, 8)]
)
def test_default_sampler_is_the_stock_pipelines(name, steps, guidance):
    assert load_tiny_generator(name).default_sampler == SamplerConfig(steps=steps, guidance=guidance)


def test_hunyuan_encodes_quoted_text_with_its_second_encoder():
    plain, quoted = prepare_pipeline("hunyuan")[0].encode_prompts(["a car", 'a car "stop"'])
    assert not plain["glyph_mask"].any() and quoted["glyph_mask"].any() and quoted["glyphs"].any()
