"""Keeps each row of a classifier's head with the label that it was trained for."""

import copy
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..preprocessing.rows import Stats

if TYPE_CHECKING:  # A project may not have transformers.
    from transformers import PreTrainedModel


def label_names(stats: Stats) -> list[str]:
    return stats.get("target", {}).get("names") or stats.get("labels") or []


def order_pretrained_head(model: nn.Module, labels: list[str]) -> None:
    """Reorders a pretrained head's rows to match `labels`. Rows for new labels start afresh."""
    trained_for = getattr(model, "pretrained_labels", None) or labels
    if not labels or trained_for == labels:
        return
    new_parameters: Any = model.new_parameters
    distinct = dict(model.named_parameters())  # A head that layers share is listed once here.
    for name, first_row in head_rows(model, len(labels)).items():
        if name in new_parameters or name not in distinct:
            continue
        kept = distinct[name].data
        fresh = 0.02 * torch.randn_like(kept) if kept.ndim > 1 else kept.mean().expand_as(kept)
        kept.copy_(reorder(kept, fresh, trained_for, labels, first_row))
        if None in _matches(trained_for, labels):
            new_parameters.add(name)


def reorder(saved: Tensor, fresh: Tensor, old: list[str], new: list[str], first_row: int) -> Tensor:
    """Returns `fresh`, with the `saved` row of each label that is in both `old` and `new`.

    The rows before and after those of the labels, such as a box's coordinates, are copied too.
    """
    result = fresh.clone()
    result[:first_row] = saved[:first_row]
    result[first_row + len(new) :] = saved[first_row + len(old) :]
    for row, source in enumerate(_matches(old, new)):
        if source is not None:
            result[first_row + row] = saved[first_row + source]
    return result


def _matches(old: list[str], new: list[str]) -> list[int | None]:
    """Returns each new label's index among the old ones. transformers calls class 3 LABEL_3."""
    exact = {name: index for index, name in enumerate(old)}
    loose = {str(name).casefold().removeprefix("label_"): index for name, index in exact.items()}
    return [exact.get(name, loose.get(name.casefold().removeprefix("label_"))) for name in new]


def head_rows(model: nn.Module, count: int) -> dict[str, int]:
    """Finds the parameters with a row for each of `count` labels.

    The result maps each parameter's name to the row of the first label. If a head has other rows
    before those of the labels, the model's `first_label_row` counts them.
    """
    network = getattr(model, "network", None)
    if network is not None and hasattr(network, "save_pretrained"):
        return dict.fromkeys((f"network.{name}" for name in _sized_by_labels(network)), 0)
    first_row = getattr(model, "first_label_row", 0)
    heads = [
        (name, layer)
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) and len(layer.weight) == first_row + count
    ]
    if not heads:
        return {}
    prefix, head = heads[-1]
    return {name: first_row for name, _ in head.named_parameters(prefix)}


def _sized_by_labels(network: "PreTrainedModel") -> list[str]:
    """Names the parameters that grow with one more label. This finds all of a detector's heads."""
    config = copy.deepcopy(network.config)
    config.num_labels += 1
    with torch.device("meta"):
        larger = dict(type(network)(config).named_parameters(remove_duplicate=False))
    parameters = network.named_parameters(remove_duplicate=False)
    return [name for name, parameter in parameters if larger[name].shape != parameter.shape]
