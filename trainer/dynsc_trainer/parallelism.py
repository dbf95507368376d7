"""Model parallelism within a stage: FSDP2 shards the weights, and context parallelism the tokens."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from diffusers import ContextParallelConfig, ParallelConfig, WanTransformer3DModel
from diffusers.hooks import apply_context_parallel
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

from dynsc.config.recipe import AnyStage, Recipe, get_stage_name
from dynsc.errors import DynscError
from dynsc.generators.kernels.acceleration import get_blocks
from dynsc.generators.lora.adapters import copy_modules, get_adapter_weights
from dynsc.generators.protocol import Generator
from dynsc_trainer.distributed import RankGroup


def validate_parallelism(
    recipe: Recipe, stages: Sequence[AnyStage], generator: Any, world_size: int, *, has_local_worker: bool
) -> None:
    """Raise `DynscError` unless `world_size` ranks can train `stages`. It reads only the model's configs."""
    for stage in stages:
        name, degree = get_stage_name(stage), stage.context_parallel
        if stage.fsdp and stage.kind == "nft" and has_local_worker and world_size > 1:
            raise DynscError(
                f"stage {name} has fsdp=true, but an in-process worker needs the whole model: "
                "give --redis and start dynsc worker, or set fsdp=false"
            )
        if (stage.fsdp or degree > 1) and generator.architecture.expert_count > 1:
            raise DynscError(
                f"stage {name} has fsdp=true or context_parallel > 1, which a model with several experts "
                "does not support: ranks would route their samples to different experts"
            )
        if degree == 1:
            continue
        geometry = generator.architecture.geometry
        if generator.transformer_class is not WanTransformer3DModel:
            raise DynscError(
                f"stage {name} has context_parallel={degree}, which supports Wan and not {geometry.family}; "
                "set context_parallel=1"
            )
        counts = {"ranks": world_size, "attention heads": generator.transformer_config["num_attention_heads"]}
        for seconds in stage.lengths:
            shape = recipe.video.get_clip_shape(seconds)
            counts[f"tokens in a clip of {seconds:g} s"] = geometry.count_tokens(shape)
        for subject, count in counts.items():
            if count % degree:
                raise DynscError(
                    f"stage {name} has context_parallel={degree}, "
                    f"which must divide the number of {subject}, {count}"
                )


def parallelize_policies(
    generator: Generator, policies: Sequence[nn.Module], ranks: RankGroup
) -> list[nn.Module]:
    """Return `policies`, parallelized as `ranks` specifies. Every rank must call it.

    Each is modified in place, except `generator.transformer`, which is copied: an in-process worker and later
    stages use it. Under FSDP it moves to host memory, so create all of a stage's policies before this call.
    """
    if not ranks.is_fsdp and ranks.context_size == 1:
        return list(policies)
    base, device = generator.transformer, generator.device
    policies = [copy_modules(policy) if policy is base else policy for policy in policies]
    for policy in policies:
        for block in get_blocks(policy):
            # A compiled, checkpointed block is called through its class's `forward`, which skips the hooks.
            vars(block).pop("forward", None)
    if ranks.context_size > 1:
        config = _create_context_parallel_config(ranks, device)
        for policy in policies:
            _shard_tokens(policy, config)
    if ranks.is_fsdp:
        mesh = init_device_mesh(device.type, (ranks.world_size,))
        for policy in policies:
            _shard_weights(policy, mesh)
            _share_shards(policy, policies[0])
        base.to("cpu")
    return policies


def _create_context_parallel_config(ranks: RankGroup, device: torch.device) -> Any:
    """Ulysses attention over consecutive ranks. `enable_parallelism` would choose the device itself."""
    shape, names = (ranks.data_size, 1, ranks.context_size), ("data", "ring", "ulysses")
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=names)
    config = ParallelConfig(context_parallel_config=ContextParallelConfig(ulysses_degree=ranks.context_size))
    config.setup(ranks.rank, ranks.world_size, device, mesh=mesh)
    return config


def _shard_tokens(policy: Any, config: Any) -> None:
    """Each rank then gets the whole prediction, and the gradient of its own tokens."""
    for processor in policy.attn_processors.values():
        processor._parallel_config = config
    apply_context_parallel(policy, config.context_parallel_config, policy._cp_plan)


def _shard_weights(policy: nn.Module, mesh: DeviceMesh) -> None:
    """Shard all but a LoRA, which is small, and is published and averaged on every rank."""
    # The prediction is a view, which only an in-place operation would make unsafe. The losses have none.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor", UserWarning)
    adapter: set[Any] = set(get_adapter_weights(policy).values())
    for module in (*get_blocks(policy), policy):
        fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=adapter)
        assert isinstance(module, FSDPModule)
        # Each loss is already divided by the size of the whole batch.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)


def _share_shards(policy: nn.Module, source: nn.Module) -> None:
    """Point the frozen base of `policy` at the shards of `source`, so that a rank stores them once."""
    if policy is source:
        return
    shards = {name.replace(".base_layer", ""): weight for name, weight in source.state_dict().items()}
    shared = {
        name: shards[name.replace(".base_layer", "")]
        for name, weight in policy.named_parameters()
        if isinstance(weight, DTensor)
    }
    policy.load_state_dict(shared, strict=False, assign=True)
