"""FSDP2 as a Lightning strategy, whose checkpoints open on any number of devices.

A rank reads only its own rows of the blocks' weights and of the optimizer's state. A small model's
checkpoint is gathered into one file, and a large one's is sharded.

Lightning's own FSDP strategies either refuse the CPU or number the
optimizer's state in another order.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning_utilities import apply_to_collection
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from ..errors import UserError
from ..modules import deferred
from ..modules.blocks import blocks
from ..modules.spreading import own_rows
from ..runs.config import FsdpSettings
from ..runs.storage import AtomicCheckpointIO, Checkpoint
from .shard_writer import ShardWriter

#: With `fsdp.sharded_checkpoints=auto`, a model of more parameters than this gets them.
LARGE_MODEL = 250_000_000


class ShardedStrategy(DDPStrategy):
    def __init__(self, settings: FsdpSettings) -> None:
        super().__init__()
        self.settings = settings
        self.writer: ShardWriter | None = None

    @property
    def files(self) -> AtomicCheckpointIO:
        return cast(AtomicCheckpointIO, self.checkpoint_io)

    def setup(self, trainer: Trainer) -> None:
        module: Any = self.lightning_module
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        model = getattr(module, "model", torch.nn.Module())
        if set(module.parameters()) - set(model.parameters()):
            raise UserError("trainer=fsdp needs all of the task's parameters inside its `model`.")
        if self._layer_sync:
            self._layer_sync.apply(module)
        is_large = sum(parameter.numel() for parameter in model.parameters()) > LARGE_MODEL
        choice = self.settings.sharded_checkpoints
        if choice is True or (choice == "auto" and is_large):
            self.writer = ShardWriter(self.files)
        self._shard(module)
        self.model_to_device()
        self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def _shard(self, module: Any) -> None:
        model = module.model
        deferred.stop_borrowing(model)
        waiting = {}
        for name, parameter in model.named_parameters():
            if (source := deferred.source_of(parameter)) is not None:
                waiting[parameter] = name, source, parameter.shape
                parameter.data = torch.empty(0)  # Converting its type then costs no memory.
                del parameter.source
        self.precision_plugin.convert_module(module)
        mesh = self._mesh()
        # fully_shard moves one block at a time to the device.
        for block in [*blocks(model), model]:
            own = [(p, *waiting.pop(p)) for p in block.parameters() if p in waiting]
            for parameter, _name, _source, shape in own:
                parameter.data = parameter.new_empty(shape)
            policy = MixedPrecisionPolicy() if block is model else self._policy(module, block)
            fully_shard(block, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
            for parameter, name, source, _shape in own:
                parameter.data = parameter.new_empty(0)
                _fill(model.get_parameter(name), source)

    def _mesh(self) -> DeviceMesh:
        """Nodes are replicas by default, so that weights travel only over a node's fast links."""
        per_node = self.world_size // self.num_nodes
        if self.settings.across_nodes or 1 in (per_node, self.num_nodes):
            return init_device_mesh(self.root_device.type, (self.world_size,))
        shape, names = (self.num_nodes, per_node), ("replicate", "shard")
        return init_device_mesh(self.root_device.type, shape, mesh_dim_names=names)

    def _policy(self, task: nn.Module, block: nn.Module) -> MixedPrecisionPolicy:
        """Under mixed precision, a block's weights travel in bfloat16. Gradients stay float32."""
        is_mixed = (
            self.precision_plugin.precision == "bf16-mixed" and self.root_device.type == "cuda"
        )
        # A layer with statistics needs its weights in the type of those.
        has_statistics = any(hasattr(layer, "running_mean") for layer in block.modules())
        if not is_mixed or has_statistics or getattr(task, "scores_in_float32", True):
            return MixedPrecisionPolicy()
        return MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)

    def _gathered(self, state: dict[str, object]) -> dict[str, object]:
        """Gathers each sharded tensor of a state dict onto the CPU of rank 0."""

        def gather(shard: DTensor) -> torch.Tensor | None:
            whole = shard.full_tensor().detach()
            return whole.cpu() if self.is_global_zero else None

        return apply_to_collection(state, DTensor, gather)

    def lightning_module_state_dict(self) -> dict[str, object]:
        assert self.lightning_module is not None
        if not self.writer:
            return self._gathered(self.lightning_module.state_dict())
        return self.lightning_module.state_dict(keep_vars=True)  # Tied weights stay one object.

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        state = optimizer.state_dict()
        return state if self.writer else self._gathered(state)

    def save_checkpoint(
        self, checkpoint: Checkpoint, filepath: str | Path, storage_options: Any = None
    ) -> None:
        if self.writer and storage_options:
            # The host has room for a copy of a GPU's shards. On a CPU, a copy would double them.
            contents = self.files.complete(checkpoint, storage_options)
            may_copy = self.root_device.type != "cpu"
            self.writer.start(contents, Path(filepath), storage_options["send"], may_copy)
        else:  # A callback of the user's expects one file, which exists when this returns.
            super().save_checkpoint(self._gathered(checkpoint), filepath, storage_options)

    def post_backward(self, closure_loss: torch.Tensor) -> None:
        if self.root_device.type == "cpu":  # The optimizer is about to change what is being saved.
            self.files.wait()

    def load_checkpoint(self, checkpoint_path: str | Path, *_: object, **__: object) -> Checkpoint:
        return self.files.load_checkpoint(checkpoint_path, mmap=True)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        deferred.load_later(self.lightning_module, checkpoint["state_dict"], strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            for number, state in saved["state"].items():
                parameter = parameters[number]
                for name, value in state.items():
                    if getattr(value, "shape", None) == parameter.shape:
                        state[name] = _fill(torch.empty_like(parameter), value)
            optimizer.load_state_dict(saved)


@torch.no_grad()
def _fill(sharded: Any, source: deferred.Source) -> DTensor:
    """Reads this rank's rows into a sharded tensor."""
    mesh = sharded.device_mesh
    rows = own_rows(source, len(sharded), mesh.get_coordinate()[-1], mesh.shape[-1])
    sharded.to_local().copy_(rows)
    return sharded
