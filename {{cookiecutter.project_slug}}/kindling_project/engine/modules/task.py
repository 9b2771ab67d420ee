"""The LightningModule under every task. It makes results independent of the number of devices.

In training, each shard's loss is weighted so that the gradient is that of the global batch. In
evaluation, the outputs of all steps are gathered and scored in one place, so any metric is exact.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self, SupportsFloat

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from .. import ranks
from ..batches.batch import Shard, side_by_side, unpack
from ..errors import UserError
from ..gpu.compiling import compile_model
from ..preprocessing.rows import Stats
from ..runs.plain_values import ARGUMENTS
from . import gathering
from .arguments import describe
from .blocks import checkpoint_activations
from .heads import label_names, order_pretrained_head
from .names import loader_prefix, without_split
from .optimizing import Optimizing
from .outputs import OutputCollector, Outputs, pop_scalars


class BaseTask(Optimizing):
    """A subclass writes `step`, and usually `score` and `predict`."""

    _arguments: dict[str, object]

    #: How many of the worst test rows the report shows.
    shown_rows = 12
    #: For how many test rows the report shows the predictions before and after training.
    compared_rows = 0
    #: Whether the test split is also scored before training. Those scores start with `initial/`.
    scores_before_training = False
    #: Set this if the outputs are quantities, such as prices, which half precision would round.
    #: Otherwise scoring and predicting use the precision of training.
    scores_in_float32 = False
    #: Whether the report keeps the order of `breakdown`, and does not put the worst first.
    keeps_breakdown_order = False
    #: Pairs of a score's key and what the terminal and the report call it.
    score_titles: tuple[tuple[str, str], ...] = ()
    #: Whether export.py offers ONNX.
    has_onnx = True
    #: The columns of `predict` that hold a file's bytes, each with its suffix. predict.py writes
    #: those files into a folder, and their paths into its table.
    file_columns: ClassVar[Mapping[str, str]] = {}
    #: Further formats for predict.py. Each function writes tables to a path, and counts the rows.
    writers: ClassVar[Mapping[str, Callable[[Path, Iterable[pa.Table]], int]]] = {}

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        """Notes the constructor's arguments, for `load_from_checkpoint`."""
        task = super().__new__(cls)
        names = list(inspect.signature(cls.__init__).parameters)[1:]
        vars(task)["_arguments"] = describe(dict(zip(names, args, strict=False)) | kwargs)
        return task

    def __init__(
        self,
        stats: Stats,
        model: Callable[..., nn.Module],
        loss: Callable[..., Tensor] | None = None,
        compile: bool | str = False,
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
        if compile not in (True, False, "auto"):
            raise UserError("task.compile must be true, false or auto.")
        if compile is True:  # A run decides `auto` once it knows its length and its device.
            compile_model(self.model)
        if activation_checkpointing:
            checkpoint_activations(self.model)
        #: The scores of the latest evaluation. Rank 0 also has its outputs.
        self.scores: dict[str, float] = {}
        self.outputs: Outputs = {}
        #: The latest training step's outputs that are single numbers, apart from its loss.
        self.scalars: dict[str, Tensor] = {}
        self._collectors: dict[int, OutputCollector] = {}
        #: What `calibrate` returned for these weights. Checkpoints store it.
        self.calibration: dict[str, Any] = {}
        #: The sorted hashes of the rows, and what `precompute` gave for each before training.
        self.initial_values: tuple[np.ndarray, Tensor] | None = None
        #: A run sets this, unless its data is a stream.
        self.cached_rows: gathering.CachedRows | None = None
        self._shard: Shard | None = None
        #: What `step` has logged. It is None outside that method.
        self._logged: dict[str, object] | None = None

    def build_model(self, model: Callable[..., nn.Module]) -> nn.Module:
        """Calls the config's `model`. Override this to pass it sizes from `self.stats`."""
        return model()

    def step(self, batch: Any) -> Outputs:
        """Returns the batch's mean `loss`, and any outputs that have an item for each row.

        With `losses`, one for each row or each loss term, the report shows the worst rows. Rows
        with the same `cluster` count as one observation in the report's intervals. An output that
        is a single number, or a number given to `self.log`, is averaged like the loss.
        """
        raise NotImplementedError

    def score(self, outputs: Outputs) -> Mapping[str, SupportsFloat]:
        """Computes metrics from what `step` returned for a whole split. Tensors are on the CPU."""
        return {}

    def compare_rows(self, outputs: Outputs) -> Outputs:
        """May replace a split's outputs with ones that depend on all its rows, such as ranks.

        It is called once before `score`, which the report calls many times on resampled rows.
        """
        return outputs

    def predict(self, batch: Any) -> Outputs:
        """Returns the columns that predict.py writes, each with an item for each row."""
        raise NotImplementedError

    def calibrate(self, outputs: Outputs) -> dict[str, Any]:
        """Fits what needs held-out rows, such as a threshold, to the outputs of each validation.

        The result is `self.calibration` from then on. It may hold numbers, lists and tensors.
        """
        return {}

    def precompute(self, batch: Any) -> Tensor:
        """Write this if the loss needs values of the untrained model, with a row for each row.

        The engine calls it once for all rows before training, and `precomputed` looks them up. Each
        batch needs `row_hashes`, a list of numbers that are equal only for equal rows.
        """
        raise NotImplementedError

    def precomputed(self, batch: Any) -> Tensor:
        if self.initial_values is None and self.training and self._trainer is None:
            with torch.no_grad():  # This is a trial step, before any training.
                return self.precompute(batch)
        hashes = np.array(batch["row_hashes"], np.uint64)
        if self.initial_values is not None:
            known, values = self.initial_values
            places = known.searchsorted(hashes).clip(max=len(known) - 1)
            if np.array_equal(known[places], hashes):
                return values[places].to(self.device, non_blocking=True)
        raise UserError(
            f"Only train.py and evaluate.py precompute what {type(self).__name__} needs."
        )

    def breakdown(self, outputs: Outputs) -> dict[str, dict[str, float]]:
        """Returns scores for each class or column. The report makes them for a classifier."""
        return {}

    def draw(self, batch: Any) -> list[Outputs]:
        """Returns each row's `boxes`, its `picture`, or its `title` and named `lines`.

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

    def gather_batch(self, tensor: Tensor) -> Tensor:
        """Returns the whole global batch's rows of a tensor, with gradients. Call it in `step`.

        A loss that compares rows, such as a contrastive one, is then the same on any devices.
        """
        shard, self._rows_loaded = self._shard, len(tensor)
        if shard and shard.parts > ranks.world_size():
            raise UserError(
                f"The loss of {type(self).__name__} needs the whole batch at once, so it cannot "
                "use trainer.accumulate_grad_batches. To save memory, use more devices or "
                "task.activation_checkpointing=true."
            )
        if shard is None or shard.may_lack_rows:
            self._shard = side_by_side(0 if shard and shard.is_filler else len(tensor))
        return gathering.gather_rows(tensor, self._shard) if self._shard else tensor

    def over_whole_batch(
        self, compute: Callable[[Any], dict[str, Tensor]], batch: Any
    ) -> dict[str, Tensor]:
        """Returns `compute(batch)` as if `batch` were the whole global batch, with gradients.

        Unlike `gather_batch`, this is exact under accumulation too, where it computes each row
        twice. Call it once in `step`. The tensors hold numbers, with an item for each row.
        """
        shard = self._shard
        if shard and shard.parts > ranks.world_size():
            if self.cached_rows:
                return self.cached_rows.gather(compute, batch, shard, self.device)
            if self._trainer is None:  # This is a trial step, before any training.
                return compute(batch)
        return {name: self.gather_batch(tensor) for name, tensor in compute(batch).items()}

    def own_rows(self, tensor: Tensor) -> Tensor:
        """Undoes `gather_batch`: it returns this process's rows, as the outputs of `step` need."""
        return gathering.own_rows(tensor, self._shard, self._rows_loaded) if self._shard else tensor

    def log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        """Within `step`, this makes a number one of its outputs, for a curve of each split."""
        is_mean = kwargs.get("reduce_fx", "mean") == "mean" and not isinstance(value, Metric)
        if self._logged is None or not is_mean:
            super().log(name, value, *args, **kwargs)
        else:
            self._logged[without_split(name)] = torch.as_tensor(value).detach().reshape(())

    def _step(self, inputs: object, shard: Shard | None) -> Outputs:
        self._shard, self._logged = shard, {}
        try:
            outputs = self.step(inputs)
            return self._logged | outputs
        finally:
            self._shard = self._logged = None

    def training_step(self, batch: object) -> Tensor:
        inputs, shard = unpack(batch)
        outputs = self._step(inputs, shard)
        loss = outputs["loss"]
        self.scalars = {k: torch.as_tensor(v).detach() for k, v in pop_scalars(outputs).items()}
        for name, value in self.scalars.items():
            self.log(f"train/{name}", value.float())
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

    def validation_step(self, batch: object, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, dataloader_idx)

    def _evaluate(self, batch: object, dataloader_idx: int) -> None:
        inputs, shard = unpack(batch)
        in_float32 = torch.autocast(self.device.type, enabled=False)
        with in_float32 if self.scores_in_float32 else nullcontext():
            outputs = self._step(inputs, shard)
        if dataloader_idx not in self._collectors:
            self._collectors[dataloader_idx] = OutputCollector()
        self._collectors[dataloader_idx].add(outputs, inputs, shard)

    def test_step(self, batch: object, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, dataloader_idx)

    def predict_step(self, batch: object, batch_idx: int = 0, dataloader_idx: int = 0) -> Outputs:
        inputs, shard = unpack(batch)
        outputs = self.predict(inputs)
        if shard is not None and shard.is_filler:
            return {name: values[:0] for name, values in outputs.items()}
        return outputs

    def on_validation_epoch_end(self) -> None:
        self._score_split("validation", self.trainer.val_dataloaders)
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self.step_plateau(self.scores)

    def on_test_epoch_end(self) -> None:
        self._score_split("test", self.trainer.test_dataloaders)

    def _score_split(self, split: str, loaders: object) -> None:
        collectors, self._collectors = self._collectors, {}
        scores: dict[str, float] = {}
        main_outputs: Outputs = {}
        self.outputs = {}  # This frees the previous evaluation's outputs first.
        for number in sorted(collectors):
            self.outputs, means = collectors.pop(number).gather()
            if number == 0 and split == "validation" and self.trainer.state.fn == "fit":
                self.calibration = ranks.on_rank_zero(lambda: self.calibrate(self.outputs))
            own = ranks.on_rank_zero(partial(self._compute_scores, means))
            if number == 0:
                main_outputs = self.outputs
            scores |= {loader_prefix(number, loaders) + k: v for k, v in own.items()}
        self.outputs = main_outputs
        self.scores = scores
        named = {f"{split}/{name}": float(score) for name, score in self.scores.items()}
        # This is for callbacks that monitor a score, and for what `trainer.test` returns. A run's
        # own callback writes the validation scores to its loggers.
        # All ranks have the same scores, and these two flags together say that none need syncing.
        logger = None if split == "test" else False
        self.log_dict(named, logger=logger, sync_dist=True, rank_zero_only=True)

    def score_batches(self, batches: Iterable[object]) -> dict[str, float]:
        """Scores batches outside Lightning's loops. All ranks call it."""
        for batch in batches:
            self._evaluate(batch, 0)
        self.outputs, means = self._collectors.pop(0).gather()
        return ranks.on_rank_zero(partial(self._compute_scores, means))

    def _compute_scores(self, means: dict[str, float]) -> dict[str, float]:
        self.outputs = self.compare_rows(self.outputs)
        scores = {name: _to_float(value) for name, value in self.score(self.outputs).items()}
        return {"rows": len(self.outputs["example"]), "loss": self.outputs["loss"]} | means | scores

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[ARGUMENTS] = self._arguments
        checkpoint["calibration"] = self.calibration

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.calibration = checkpoint.get("calibration", {})

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: Any = None, **kwargs: Any
    ) -> Self:
        """Loads a run's checkpoint, or a plain Trainer's. Keywords replace the saved arguments."""
        from ..runs.loading import load_task  # That module imports this one.

        return load_task(cls, Path(checkpoint_path), map_location, kwargs)


def _to_float(score: SupportsFloat) -> float:
    """Keeps a float32 score as it prints, so that 0.9 is not stored as 0.8999999761581421."""
    if isinstance(score, Tensor) and score.dtype == torch.float32:
        return float(str(score.detach().cpu().numpy().reshape(())))
    return float(score)
