"""The base of every task. A subclass says what one batch costs, and nothing about processes.

The loss of each process's shard is weighted so that the gradient is that of the global batch. In
evaluation, the steps' outputs are gathered and scored in one place, so any metric is exact.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning import LightningModule
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from ..engine import ranks
from ..engine.batches.sampling import Shard
from ..engine.errors import UserError
from ..engine.memory import Trimmer
from ..engine.modules.blocks import checkpoint_activations
from ..engine.modules.heads import label_names, order_pretrained_head
from ..engine.preprocessing.preprocessor import Stats
from .optimizers import grouped_optimizer

Outputs = dict[str, Any]


def _in_order(parts: list[Tensor], order: np.ndarray) -> Tensor:
    """torch.cat(parts)[order], without holding a second copy. It empties `parts`."""
    if sum(map(len, parts)) != len(order):
        raise ValueError("Each output of `step` but `loss` needs an item for each row.")
    places = list(torch.from_numpy(np.argsort(order)).split([len(part) for part in parts]))
    result, trim = parts[0].new_empty(len(order), *parts[0].shape[1:]), Trimmer()
    while parts:
        result[places.pop()] = parts.pop().to(result.dtype)
        trim()
    return result


class Task(LightningModule):
    """`model`, `optimizer` and `scheduler` are the config's sections, waiting to be called.

    `new_lr_factor` multiplies the learning rate of the parameters named in the model's
    `new_parameters`, which a pretrained model did not bring. With `optimizer.lr=auto`,
    the model's `learning_rate` is used.
    """

    #: The score that chooses the best checkpoint, unless `checkpoint.monitor` names another.
    monitor = "loss"
    #: "min" or "max", for a monitor whose name does not show it.
    monitor_mode = "auto"
    #: How many of the worst test rows the report shows.
    shown_rows = 12
    #: Whether export.py offers ONNX.
    has_onnx = True

    def __init__(
        self,
        stats: Stats,
        model: Callable[..., nn.Module],
        optimizer: Callable[..., torch.optim.Optimizer],
        scheduler: Callable[..., Any],
        loss: Callable[..., Tensor] | None = None,
        new_lr_factor: float = 1.0,
        compile: bool = False,
        activation_checkpointing: bool = False,
    ) -> None:
        super().__init__()
        self.stats, self.loss, self.new_lr_factor = stats, loss, new_lr_factor
        self._loss_is_unused = isinstance(loss, nn.Module)
        if isinstance(loss, nn.Module):
            loss.register_forward_hook(self._note_loss_call)
        self.make_optimizer, self.make_scheduler = optimizer, scheduler
        self.model = self.build_model(model)
        order_pretrained_head(self.model, label_names(stats))
        if activation_checkpointing:
            checkpoint_activations(self.model)
        if compile:
            self.model.compile()  # in place, so that the parameters keep their names
        #: The latest evaluation's scores, and on rank 0 its outputs, with `example` numbers.
        self.scores: dict[str, float] = {}
        self.outputs: Outputs = {}
        self._steps: list[tuple[Shard, Outputs]] = []
        self._trim = Trimmer()

    def build_model(self, model: Callable[..., nn.Module]) -> nn.Module:
        """Override this to pass the model what it needs from `self.stats`."""
        return model()

    def step(self, batch: Any) -> Outputs:
        """`loss`, the batch's mean; and for `score`, tensors or lists with an item per row.

        With `losses`, one for each row or each of its loss_terms, the report shows the worst rows. Rows
        with the same `cluster` count as one observation in its intervals.
        """
        raise NotImplementedError

    def score(self, outputs: Outputs) -> dict[str, Any]:
        """Metrics, from the outputs of `step` for a whole split. They are on the CPU."""
        return {}

    def predict(self, batch: Any) -> Outputs:
        """The columns that predict.py writes: tensors or lists with an item per row."""
        raise NotImplementedError

    def breakdown(self, outputs: Outputs) -> dict[str, dict[str, float]]:
        """Scores for each class or column, for the report."""
        return {}

    def for_intervals(self, outputs: Outputs) -> tuple[Callable[[Outputs], Any], Outputs]:
        """The function and the outputs that the report resamples, if `score` is too slow."""
        return self.score, outputs

    def draw(self, batch: Any) -> list[dict[str, Any]]:
        """For the report, each row's `boxes` or `lines`. Without them it shows `predict`."""
        return []

    def example(self, preprocessor: Any, rows: int, length: int) -> dict[str, Tensor]:
        """Made-up inputs of `portable`. Whatever size varies in real ones must follow `length`."""
        raise UserError(f"To export {type(self).__name__}, give it an `example` method.")

    def portable(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """What an exported model computes."""
        network: Any = getattr(self.model, "network", None)
        stock = hasattr(network, "save_pretrained")
        return {"logits": network(**inputs).logits if stock else self.model(*inputs.values())}

    @property
    def shard(self) -> Shard:
        return self.trainer.datamodule.shard  # type: ignore[attr-defined]

    def training_step(self, batch: Any) -> Tensor:
        loss, weight = self.step(batch)["loss"], self.shard.weight
        if self._loss_is_unused and self.global_step == 0:
            raise UserError(
                f"The config names a loss, but {type(self).__name__}.step computes its own. "
                "Leave out `loss`, or call self.loss in that method."
            )
        return loss if weight == 1 else loss * weight

    def _note_loss_call(self, *_: Any) -> None:
        self._loss_is_unused = False

    def validation_step(self, batch: Any) -> None:
        # In bfloat16, a row's rounding would depend on its neighbours, and so on the devices.
        with torch.autocast(self.device.type, enabled=False):
            outputs = self.step(batch)
        if self.shard.filler:
            return
        outputs = apply_to_collection(outputs, Tensor, Tensor.cpu)
        rows = self.shard.index
        if "losses" in outputs and len(outputs["losses"]) != len(rows):
            loss_terms = self.trainer.datamodule.prepared.loss_terms[rows]  # type: ignore[attr-defined]
            sums = np.add.reduceat(outputs["losses"].numpy(), loss_terms.cumsum() - loss_terms)
            outputs["losses"] = torch.from_numpy(sums / loss_terms)
        self._steps.append((self.shard, outputs))
        self._trim()

    def on_validation_epoch_end(self) -> None:
        steps = [step for part in ranks.gather(self._steps) for step in part]
        self._steps, self._trim = [], Trimmer()
        self.scores = ranks.on_rank_zero(partial(self._score, steps))
        if self.trainer.validating:  # for callbacks that monitor a score
            named = {f"validation/{name}": float(score) for name, score in self.scores.items()}
            self.log_dict(named, logger=False, rank_zero_only=True)

    test_step = validation_step
    on_test_epoch_end = on_validation_epoch_end

    def _score(self, steps: list[tuple[Shard, Outputs]]) -> dict[str, float]:
        examples = np.concatenate([shard.index for shard, _ in steps])
        order = np.argsort(examples)
        total = sum(float(outputs.pop("loss")) * shard.loss_terms for shard, outputs in steps)
        self.outputs = {"example": examples[order]}
        for name in list(steps[0][1]):
            parts = [outputs.pop(name) for _, outputs in steps]
            if isinstance(parts[0], Tensor):
                self.outputs[name] = _in_order(parts, order)
            else:
                items = [item for part in parts for item in part]
                self.outputs[name] = [items[row] for row in order]
        self.outputs["loss"] = total / sum(shard.loss_terms for shard, _ in steps)
        scores = {name: float(value) for name, value in self.score(self.outputs).items()}
        return {"rows": len(examples), "loss": self.outputs["loss"], **scores}

    def configure_optimizers(self) -> Any:
        # Under 16-mixed, a fused optimizer would unscale the gradients only after clipping.
        may_fuse = self.trainer.precision != "16-mixed"
        optimizer = grouped_optimizer(self.make_optimizer, self, self.new_lr_factor, may_fuse)
        takes_total = "total_steps" in inspect.signature(self.make_scheduler).parameters
        total = {"total_steps": self.trainer.max_steps} if takes_total else {}
        scheduler = {"scheduler": self.make_scheduler(optimizer, **total), "interval": "step"}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        """Lightning would keep the gradients through the next forward pass, when memory peaks."""
        optimizer.step(closure=optimizer_closure)
        optimizer.zero_grad()

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Any) -> None:
        """Done in `optimizer_step`."""

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        """Lightning's own refuses fused optimizers under mixed precision, even bfloat16."""
        if gradient_clip_val:
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            by_value = gradient_clip_algorithm == "value"
            clip = nn.utils.clip_grad_value_ if by_value else nn.utils.clip_grad_norm_
            clip(parameters, gradient_clip_val)
