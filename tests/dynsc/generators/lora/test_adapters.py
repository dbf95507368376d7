import copy
import json

import pytest
import torch
from diffusers import WanTransformer3DModel
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

from dynsc.config.model import AdapterConfig
from dynsc.errors import DynscError
from dynsc.generators.lora.adapters import (
    create_lora_policy,
    get_adapter_weights,
    load_adapter,
    merge_adapter,
    read_adapter,
    save_adapter,
)
from tests.support.models import perturb_weights
from tests.support.pipelines import load_tiny_generator

LORA = AdapterConfig(rank=4, alpha=12)
LARGER_LORA = AdapterConfig(rank=6, alpha=5, targets=(*LORA.targets, "ffn.net.0.proj"))
RNG = torch.Generator().manual_seed(0)
INPUTS = torch.randn(1, 16, 2, 4, 4, generator=RNG), torch.tensor([500]), torch.ones(1, 3, 16)
DOWN, UP = torch.randn(2, 24, generator=RNG), torch.randn(24, 2, generator=RNG)


@pytest.fixture(scope="module")
def base(tiny_wan):
    return WanTransformer3DModel.from_pretrained(tiny_wan, subfolder="transformer").requires_grad_(False)


def run_forward(model):
    return model(*INPUTS, return_dict=False)[0]


def create_perturbed_policy(base, lora=LORA):
    policy = create_lora_policy(base, lora)
    perturb_weights(get_adapter_weights(policy))
    return policy


def create_policy_from_file(path, base, lora=LARGER_LORA):
    policy = create_lora_policy(base, lora)
    load_adapter(policy, read_adapter(str(path), base, lora, seed=3))
    return policy


def create_factor_tensors(layer, down="lora_A.weight", up="lora_B.weight"):
    return {f"{layer}.{down}": DOWN.clone(), f"{layer}.{up}": UP.clone()}


def test_policies_share_the_base_and_train_only_a_float32_adapter():
    base = load_tiny_generator("wan", dtype="bfloat16").transformer
    policy = create_lora_policy(base, AdapterConfig())
    trainable = [weight for weight in policy.parameters() if weight.requires_grad]
    assert len(trainable) == 2 * 2 * 4 * 2  # layers, attentions, projections, A and B
    assert {weight.dtype for weight in trainable} == {torch.float32}
    frozen = {weight.data_ptr() for weight in policy.parameters() if not weight.requires_grad}
    assert frozen == {weight.data_ptr() for weight in base.parameters()}


def test_adapter_does_not_modify_the_base(base):
    before = run_forward(base)
    assert (run_forward(create_perturbed_policy(base)) - before).abs().max() > 0.01
    assert run_forward(base).equal(before)


@pytest.mark.parametrize("tensor_count", [0, 5])
def test_adapter_with_missing_tensors_is_an_error(base, tensor_count):
    policy = create_lora_policy(base, LORA)
    with pytest.raises(DynscError, match="does not fit"):
        load_adapter(policy, dict(list(get_adapter_weights(policy).items())[:tensor_count]))


def test_saved_adapter_round_trips_exactly(base, tmp_path):
    weights = get_adapter_weights(create_perturbed_policy(base))
    save_adapter(tmp_path / "adapter" / "a.safetensors", weights, LORA)
    for path in (tmp_path, tmp_path / "adapter", tmp_path / "adapter" / "a.safetensors"):
        torch.testing.assert_close(read_adapter(str(path), base, LORA, 1), weights, atol=0, rtol=0)


def test_padded_lora_preserves_output_and_padding_gets_gradients(base, tmp_path):
    small_policy = create_perturbed_policy(base)
    save_adapter(tmp_path / "a.safetensors", get_adapter_weights(small_policy), LORA)
    policy = create_policy_from_file(tmp_path, base)
    torch.testing.assert_close(run_forward(policy), run_forward(small_policy))
    assert (run_forward(policy) - run_forward(base)).abs().max() > 0.01
    run_forward(policy).square().sum().backward()
    weights = get_adapter_weights(policy)
    for layer in ("blocks.0.attn1.to_v", "blocks.1.ffn.net.0.proj"):
        assert weights[f"{layer}.lora_B.weight"].grad.abs().amax(0).min() > 0


@pytest.mark.parametrize("writer", ["peft", "diffusers"])
@pytest.mark.parametrize("rslora", [False, True])
def test_peft_and_diffusers_files_preserve_output(base, tmp_path, writer, rslora):
    config = LoraConfig(
        r=2,
        lora_alpha=7,
        target_modules=["to_q", "to_v", "ffn.net.0.proj"],
        rank_pattern={"attn1.to_v": 3},
        alpha_pattern={"attn2.to_v": 1},
        use_rslora=rslora,
    )
    peft_model = copy.deepcopy(base)
    if writer == "peft":
        save = get_peft_model(peft_model, config).save_pretrained
    else:
        peft_model.add_adapter(config)
        save = peft_model.save_lora_adapter
    perturb_weights(get_adapter_weights(peft_model))
    save(tmp_path)
    torch.testing.assert_close(run_forward(create_policy_from_file(tmp_path, base)), run_forward(peft_model))


@pytest.mark.parametrize(
    ("layer", "down", "up", "alpha"),
    [
        ("transformer.blocks.1.attn2.to_out.0", "lora_A.weight", "lora_B.weight", None),
        ("blocks.1.attn2.to_out.0", "lora.down.weight", "lora.up.weight", 3.0),
        ("diffusion_model.blocks.1.cross_attn.o", "lora_A.weight", "lora_B.weight", None),
        ("diffusion_model.blocks.1.cross_attn.o", "lora_down.weight", "lora_up.weight", 0.5),
        ("blocks.1.cross_attn.o", "lora_A.default.weight", "lora_B.default.weight", None),
        ("lora_unet_blocks_1_cross_attn_o", "lora_down.weight", "lora_up.weight", 1),
    ],
)
def test_each_key_format_changes_the_same_weight(base, tmp_path, layer, down, up, alpha):
    tensors = create_factor_tensors(layer, down, up) | (
        {f"{layer}.alpha": torch.tensor(alpha)} if alpha else {}
    )
    save_file(tensors, tmp_path / "a.safetensors")
    expected, name = base.state_dict(), "blocks.1.attn2.to_out.0.weight"
    expected[name] = expected[name] + (alpha or 2) / 2 * UP @ DOWN
    merged = merge_adapter(base, read_adapter(str(tmp_path), base, LORA, 0), LORA)
    torch.testing.assert_close(merged, dict(expected))


VALID_LAYER = "diffusion_model.blocks.0.self_attn.q"


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({}, "no tensors"),
        (create_factor_tensors("unet.mid.to_q"), "another model: 1 of its 1"),
        (
            create_factor_tensors(VALID_LAYER)
            | create_factor_tensors("diffusion_model.blocks.2.self_attn.q"),
            "another model: 1 of its 2",
        ),
        (
            create_factor_tensors(VALID_LAYER) | {f"{VALID_LAYER}.lora_A.weight": torch.ones(2, 8)},
            "another model",
        ),
        (
            create_factor_tensors(VALID_LAYER)
            | create_factor_tensors("diffusion_model.vace_blocks.0.self_attn.q"),
            "not Wan's",
        ),
        (
            create_factor_tensors(VALID_LAYER) | {"diffusion_model.blocks.0.norm3.diff": torch.ones(24)},
            r"blocks\.0\.norm2\.weight",
        ),
        (create_factor_tensors(VALID_LAYER) | {f"{VALID_LAYER}.dora_scale": torch.ones(24)}, "dora_scale"),
        ({f"{VALID_LAYER}.lora_A.weight": DOWN}, "two matrices"),
        (create_factor_tensors(VALID_LAYER) | {f"{VALID_LAYER}.lora_A.weight": DOWN / 0}, "not finite"),
    ],
)
def test_partially_applicable_lora_is_an_error(base, tmp_path, tensors, cause):
    save_file(tensors, tmp_path / "a.safetensors")
    with pytest.raises(DynscError, match=cause):
        read_adapter(str(tmp_path), base, LORA, 0)


def test_oversized_lora_error_names_the_required_settings(base, tmp_path):
    save_adapter(
        tmp_path / "a.safetensors",
        get_adapter_weights(create_perturbed_policy(base, LARGER_LORA)),
        LARGER_LORA,
    )
    with pytest.raises(DynscError) as error:
        read_adapter(str(tmp_path), base, LORA, 0)
    assert str(error.value).endswith("lora.rank=6 and lora.targets=[to_q,to_k,to_v,to_out.0,ffn.net.0.proj]")


def test_invalid_lora_paths_are_errors(base, tmp_path):
    for name in ("a.safetensors", "b.safetensors", "c.pt"):
        (tmp_path / name).write_text(json.dumps("a pointer to a large file"))
    causes = {"a.safetensors": "can't use", "c.pt": "pickle", "": "2 safetensors files", "d": "no LoRA at"}
    for name, cause in causes.items():
        with pytest.raises(DynscError, match=cause):
            read_adapter(str(tmp_path / name), base, LORA, 0)


@pytest.mark.parametrize("target", ["to_out", "to_qq", "patch_embedding"])
def test_every_target_must_be_a_linear_layer(base, target):
    with pytest.raises(DynscError, match=f"'{target}', which is not .* attn1.to_out.0"):
        create_lora_policy(base, AdapterConfig(targets=("to_q", target)))


def test_merged_model_equals_the_policy_and_base_is_unchanged(base):
    policy, before, merged = (
        create_perturbed_policy(base, LARGER_LORA),
        copy.deepcopy(base.state_dict()),
        copy.deepcopy(base),
    )
    merged.load_state_dict(merge_adapter(base, get_adapter_weights(policy), LARGER_LORA))
    torch.testing.assert_close(run_forward(merged), run_forward(policy))
    torch.testing.assert_close(base.state_dict(), before, atol=0, rtol=0)
    with pytest.raises(DynscError, match="does not fit"):
        merge_adapter(base, get_adapter_weights(policy), LORA)


def test_update_too_small_for_bfloat16_survives_merging(base):
    bfloat16_base = copy.deepcopy(base).bfloat16()
    weights, name = get_adapter_weights(create_lora_policy(bfloat16_base, LORA)), "blocks.0.attn1.to_q.weight"
    perturb_weights(weights, size=1e-5)
    merged = merge_adapter(bfloat16_base, weights, LORA)
    assert {tensor.dtype for tensor in merged.values()} == {torch.float32}
    assert (merged[name] != bfloat16_base.state_dict()[name]).float().mean() > 0.99
