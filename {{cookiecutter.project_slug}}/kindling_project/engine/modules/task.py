"""The LightningModule under every task. It makes results independent of the number of devices.

In training, each shard's loss is weighted so that the gradient is that of the global batch. In
evaluation, the outputs of all steps are gathered and scored in one place, so any metric is exact.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, SupportsFloat

import pyarrow as pa
import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .. import ranks
from ..batches.batch import unpack
from ..errors import UserError
from ..preprocessing.rows import Stats
from .blocks import checkpoint_activations
from .heads import label_names, order_pretrained_head
from .outputs import OutputCollector, Outputs


class BaseTask(LightningModule):
    """A subclass writes `step`, and usually `score` and `predict`."""

    #: The score that chooses the best checkpoint, unless `checkpoint.monitor` names another.
    monitor = "loss"
    #: Set this to "min" or "max" if the monitor's name does not show which is better.
    monitor_mode = "auto"
    #: How many of the worst test rows the report shows.
    shown_rows = 12
    #: Whether export.py offers ONNX.
    has_onnx = True
    #: Further formats for predict.py. Each function writes tables to a path, and counts the rows.
    writers: ClassVar[Mapping[str, Callable[[Path, Iterable[pa.Table]], int]]] = {}

    def __init__(
        self,
        stats: Stats,
        model: Callable[..., nn.Module],
        loss: Callable[..., Tensor] | None = None,
        compile: bool = False,
        activation_checkpointing: bool = False,
    ) -> None:
        super().__init__()
        self.stats = stats
        self.loss = loss
        self._loss_is_unused = isinstance(loss, nn.Module)
        if isinstance(loss, nn.Module):
            loss.register_forward_hook(self._note_loss_call)
        self.model: Any = self.build_model(model)
        order_pretrained_head(self.model, label_names(stats))
        if activation_checkpointing:
            checkpoint_activations(self.model)
        if compile:
            self.model.compile()  # This works in place, so the parameters keep their names.
        #: The scores of the latest evaluation. Rank 0 also has its outputs.
        self.scores: dict[str, float] = {}
        self.outputs: Outputs = {}
        self._collector = OutputCollector()

    def build_model(self, model: Callable[..., nn.Module]) -> nn.Module:
        """Calls the config's `model`. Override this to pass it sizes from `self.stats`."""
        return model()

    def step(self, batch: Any) -> Outputs:
        """Returns the batch's mean `loss`, and any outputs that have an item for each row.

        With `losses`, one for each row or each loss term, the report shows the worst rows. Rows
        with the same `cluster` count as one observation in the report's intervals.
        """
        raise NotImplementedError

    def score(self, outputs: Outputs) -> Mapping[str, SupportsFloat]:
        """Computes metrics from what `step` returned for a whole split. Tensors are on the CPU."""
        return {}

    def predict(self, batch: Any) -> Outputs:
        """Returns the columns that predict.py writes, each with an item for each row."""
        raise NotImplementedError

    def breakdown(self, outputs: Outputs) -> dict[str, dict[str, float]]:
        """Returns scores for each class or column. The report makes them for a classifier."""
        return {}

    def draw(self, batch: Any) -> list[Outputs]:
        """Returns each row's `boxes`, or its `title` and named `lines`, for the report.

        Without them, the report shows what `predict` returns.
        """
        return []

    def example(self, preprocessor: Any, rows: int, length: int) -> dict[str, Tensor]:
        """Makes up inputs for `portable`. A size that varies in real inputs follows `length`."""
        raise UserError(f"To export {type(self).__name__}, give it an `example` method.")

    def portable(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Computes what the exported model should compute."""
        if hasattr(getattr(self.model, "network", None), "save_pretrained"):
            return {"logits": self.model.network(**inputs).logits}
        return {"logits": self.model(*inputs.values())}

    def training_step(self, batch: object) -> Tensor:
        inputs, shard = unpack(batch)
        loss = self.step(inputs)["loss"]
        if self._loss_is_unused and self.global_step == 0:
            raise UserError(
                f"The config names a loss, but {type(self).__name__}.step computes its own. "
                "Leave out `loss`, or call self.loss in that method."
            )
        if shard is None or shard.weight == 1:
            return loss
        if shard.weight == 0:
            loss = loss.nan_to_num()  # The mean of no loss terms is NaN.
        return loss * shard.weight

    def _note_loss_call(self, *_: object) -> None:
        self._loss_is_unused = False

    def validation_step(self, batch: object) -> None:
        inputs, shard = unpack(batch)
        # In bfloat16, a row's rounding would depend on its neighbours, and so on the devices.
        with torch.autocast(self.device.type, enabled=False):
            outputs = self.step(inputs)
        self._collector.add(outputs, inputs, shard)

    def test_step(self, batch: object) -> None:
        self.validation_step(batch)

    def on_validation_epoch_end(self) -> None:
        self._score_split("validation")

    def on_test_epoch_end(self) -> None:
        self._score_split("test")

    def _score_split(self, split: str) -> None:
        self.outputs = {}  # This frees the previous evaluation's outputs first.
        self.outputs = self._collector.gather()
        self._collector = OutputCollector()
        self.scores = ranks.on_rank_zero(self._compute_scores)
        named = {f"{split}/{name}": float(score) for name, score in self.scores.items()}
        # This is for callbacks that monitor a score, and for what `trainer.test` returns. A run's
        # own callback writes the validation scores to its loggers.
        # All ranks have the same scores, and these two flags together say that none need syncing.
        logger = None if split == "test" else False
        self.log_dict(named, logger=logger, sync_dist=True, rank_zero_only=True)

    def _compute_scores(self) -> dict[str, float]:
        scores = {name: _to_float(value) for name, value in self.score(self.outputs).items()}
        return {"rows": len(self.outputs["example"]), "loss": self.outputs["loss"], **scores}

    def build_optimizer(
        self, optimizer: Callable[..., Optimizer], groups: list[list[nn.Parameter]]
    ) -> Optimizer:
        """Calls the config's `optimizer`, fused if it can be. `lr: auto` is the model's rate."""
        arguments = inspect.signature(optimizer).parameters
        options: dict[str, object] = {}
        # Under 16-mixed, a fused optimizer would unscale the gradients only after clipping.
        may_fuse = self.trainer.precision != "16-mixed"
        if may_fuse and "fused" in arguments and arguments["fused"].default is None:
            options["fused"] = True
        if "lr" in arguments and arguments["lr"].default == "auto":
            options["lr"] = getattr(self.model, "learning_rate", 1e-3)
        return optimizer([{"params": group} for group in groups], **options)

    def build_scheduler(
        self, scheduler: Callable[..., LRScheduler], optimizer: Optimizer
    ) -> LRScheduler:
        """Calls the config's `scheduler`, and gives it `total_steps` if it takes that."""
        if "total_steps" not in inspect.signature(scheduler).parameters:
            return scheduler(optimizer)
        if self.trainer.max_steps > 0:
            return scheduler(optimizer, total_steps=self.trainer.max_steps)
        return scheduler(optimizer, total_steps=self.trainer.estimated_stepping_batches)

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: object = None
    ) -> None:
        """Frees the gradients at once. Lightning would keep them through the next forward pass."""
        optimizer.step(closure=optimizer_closure)
        optimizer.zero_grad()

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        """Does nothing, since `optimizer_step` has freed the gradients."""

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Lightning's own clipping refuses fused optimizers under any mixed precision."""
        if not gradient_clip_val:
            return
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        if gradient_clip_algorithm == "value":
            nn.utils.clip_grad_value_(parameters, gradient_clip_val)
        else:
            nn.utils.clip_grad_norm_(parameters, gradient_clip_val)


def _to_float(score: SupportsFloat) -> float:
    """Keeps a float32 score as it prints, so that 0.9 is not stored as 0.8999999761581421."""
    if isinstance(score, Tensor) and score.dtype == torch.float32:
        return float(str(score.detach().cpu().numpy().reshape(())))
    return float(score)
