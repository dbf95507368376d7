"""Updates on recorded rollouts. Under torchrun, each rank stores what it ends with in the given directory."""

import sys
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from dynsc.config.model import AdapterConfig
from dynsc.config.recipe import Recipe
from dynsc.generators.families.registry import load_generator
from dynsc.generators.lora.adapters import get_adapter_weights
from dynsc.runs.directory import RunDirectory
from dynsc.runs.generator_cache import GeneratorCache
from dynsc_trainer.distributed import init_distributed
from dynsc_trainer.nft.loss import RolloutGroup, accumulate_gradients
from dynsc_trainer.nft.policies import Policies
from dynsc_trainer.optimizer import OptimizerWrapper, ZeroOptimizerWrapper
from dynsc_trainer.parallelism import parallelize_policies
from dynsc_trainer.runner import run_stages
from tests.support.models import perturb_weights
from tests.support.runs import load_short_demo

RECIPE = load_short_demo("stages.0.micro_batch=4", "stages.0.optimizer={warmup: 0, max_grad_norm: 0.5}")
NFT_CASES = {
    "zero1": (1, {}),
    "zero2": (2, {}),
    "zero2-fsdp": (2, {"is_fsdp": True}),
    "zero2-context": (2, {"context_size": 2}),
}
"""The ZeRO stage, and the fields of the `RankGroup`."""
SFT_CASES = {"fsdp": {"fsdp": True}, "fsdp-context": {"fsdp": True, "context_parallel": 2}}


def run_updates(ranks, directory, zero=None):
    """Three micro-batches; then one, which leaves a rank idle; then NaN on one rank; then a resume."""
    [stage], generator = RECIPE.stages, load_generator(RECIPE.model, torch.device("cpu"))
    texts, random = list(generator.encode_prompts(["a red circle", "a blue square"])), torch.Generator()
    three, two = (
        RolloutGroup(
            text, text, torch.randn(size, 8, 2, 8, 8, generator=random.manual_seed(size)), weights, seed=size
        )
        for text, size, weights in zip(
            texts, (3, 2), (torch.tensor([1.5, -0.5, -1]), torch.tensor([1.0, -1])), strict=True
        )
    )

    def create_training_state():
        policies = Policies(generator.transformer, AdapterConfig(rank=3), seed=0, gradient_checkpointing=True)
        perturb_weights(get_adapter_weights(policies.current_policy), 0.002)
        *_, policies.reference_policy = parallelize_policies(
            generator, [policies.current_policy, policies.old_policy, policies.reference_policy], ranks
        )
        if ranks.is_fsdp:
            current, reference = (
                each.blocks[0].attn1.to_q for each in (policies.current_policy, policies.reference_policy)
            )
            shard = current.base_layer.weight.to_local()
            assert (
                shard.numel() * ranks.world_size == generator.transformer.blocks[0].attn1.to_q.weight.numel()
            )
            assert shard.data_ptr() == reference.weight.to_local().data_ptr()
        arguments = policies.current_policy, stage.optimizer, 10
        return policies, ZeroOptimizerWrapper(*arguments, zero) if zero else OptimizerWrapper(*arguments)

    def run_step(name, groups, inject_nan=False):
        losses = accumulate_gradients(generator, policies, groups, stage, ranks)
        if inject_nan and ranks.rank == ranks.world_size - 1:
            next(iter(get_adapter_weights(policies.current_policy).values())).grad.fill_(torch.nan)
        state = {
            "norm": torch.tensor(optimizer.step() or -1.0),
            "loss": torch.tensor(losses["loss"]),
        } | optimizer.state_dict()
        tensors.update({f"{name}:{key}": value.clone() for key, value in state.items() if not value.is_meta})

    tensors, (policies, optimizer) = {}, create_training_state()
    run_step("uneven", [three, two])
    run_step("idle", [two])
    run_step("nan", [three], inject_nan=True)
    state, checkpoint = optimizer.state_dict(), directory / f"checkpoint-{zero}.safetensors"
    ranks.run_on_main_rank(lambda: save_file(state, checkpoint))
    run_step("uninterrupted", [three, two])
    optimizer.close()
    policies, optimizer = create_training_state()
    optimizer.load_state_dict(load_file(checkpoint), completed_updates=3)
    run_step("resumed", [three, two])
    return tensors


def run_sft_stage(recipe, directory, ranks, options):
    """Train with the stage keys `options`, and interrupt and resume the run after update 2."""
    run, stage = RunDirectory(directory), recipe.stages[0].model_copy(update=options)
    recipe = recipe.model_copy(update={"stages": (stage,)})

    def interrupt_run(update, status):
        if update == 2:
            raise KeyboardInterrupt

    for on_progress in (interrupt_run, lambda *_: None):
        with suppress(KeyboardInterrupt):
            run_stages(recipe, run, GeneratorCache(torch.device("cpu"), run), nullcontext, on_progress, ranks)
    return run


def run_all_cases(ranks, directory):
    for name, (zero, options) in NFT_CASES.items():
        tensors = run_updates(replace(ranks, **options), directory, zero)
        save_file(tensors, directory / f"{name}-rank{ranks.rank}.safetensors")
    recipe = Recipe.model_validate_json((directory / "sft.json").read_text())
    for name, options in SFT_CASES.items():
        run_sft_stage(recipe, directory / name, ranks, options)


if __name__ == "__main__":
    with init_distributed("cpu") as (ranks, _):
        run_all_cases(ranks, Path(sys.argv[1]))
