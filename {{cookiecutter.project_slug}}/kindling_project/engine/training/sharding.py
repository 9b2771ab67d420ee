"""FSDP2 as a Lightning strategy, whose checkpoints are those of an unsharded run.

Weights are restored before the model is sharded, and gathered again for saving. So a run can move
between FSDP, DDP and one device. Lightning's own FSDP strategies either refuse the CPU or number
the optimizer's state in another order.
"""

from collections.abc import Mapping
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning_utilities import apply_to_collection
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from ..errors import UserError
from ..modules.blocks import blocks


class ShardedStrategy(DDPStrategy):
    def setup(self, trainer: Trainer) -> None:
        module: Any = self.lightning_module
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        model = getattr(module, "model", torch.nn.Module())
        if set(module.parameters()) - set(model.parameters()):
            raise UserError("trainer=fsdp needs all of the task's parameters inside its `model`.")
        if self._layer_sync:
            self._layer_sync.apply(module)
        self.precision_plugin.convert_module(module)
        mesh = init_device_mesh(self.root_device.type, (self.world_size,))
        # fully_shard moves one block at a time to the device.
        for block in blocks(module.model):
            policy = self._policy(module, block)
            fully_shard(block, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
        fully_shard(module.model, mesh=mesh, reshard_after_forward=True)
        self.model_to_device()
        self.setup_optimizers(trainer)
        self.setup_precision_plugin()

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
            whole = shard.full_tensor()
            return whole.cpu() if self.is_global_zero else None

        return apply_to_collection(state, DTensor, gather)

    def lightning_module_state_dict(self) -> dict[str, object]:
        return self._gathered(super().lightning_module_state_dict())

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        return self._gathered(optimizer.state_dict())

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            for number, state in saved["state"].items():
                parameter = parameters[number]
                for name, value in state.items():
                    if isinstance(value, torch.Tensor) and value.shape == parameter.shape:
                        state[name] = distribute_tensor(
                            value, parameter.device_mesh, parameter.placements, src_data_rank=None
                        )
            optimizer.load_state_dict(saved)
