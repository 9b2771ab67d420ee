"""Keeps each row of a classifier's head with the label that it was trained for."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn


def label_names(stats: Mapping[str, Any]) -> list[str]:
    return stats.get("target", {}).get("names") or stats.get("labels") or []


def order_pretrained_head(model: nn.Module, labels: list[str]) -> None:
    """A pretrained head of the right size is kept. Rows for labels that it lacks start anew."""
    trained_for = getattr(model, "pretrained_labels", None) or labels
    if not labels or trained_for == labels:
        return
    new_parameters: Any = model.new_parameters
    distinct = dict(model.named_parameters())  # a head that layers share is reordered once
    for name, first_row in head_rows(model, len(labels)).items():
        if name in new_parameters or name not in distinct:
            continue
        kept = distinct[name].data
        fresh = 0.02 * torch.randn_like(kept) if kept.ndim > 1 else kept.mean().expand_as(kept)
        kept.copy_(reorder(kept, fresh, trained_for, labels, first_row))
        if None in _matches(trained_for, labels):
            new_parameters.add(name)


def reorder(saved: Tensor, fresh: Tensor, old: list[str], new: list[str], first_row: int) -> Tensor:
    """`fresh`, with the rows of `saved` for known labels, and those around them, as a box's."""
    result = fresh.clone()
    result[:first_row] = saved[:first_row]
    result[first_row + len(new) :] = saved[first_row + len(old) :]
    for row, source in enumerate(_matches(old, new)):
        if source is not None:
            result[first_row + row] = saved[first_row + source]
    return result


def _matches(old: list[str], new: list[str]) -> list[int | None]:
    """For each new label, its index among the old ones. transformers calls class 3 LABEL_3."""
    exact = {name: index for index, name in enumerate(old)}
    loose = {str(name).casefold().removeprefix("label_"): index for name, index in exact.items()}
    return [exact.get(name, loose.get(name.casefold().removeprefix("label_"))) for name in new]


def head_rows(model: Any, count: int) -> dict[str, int]:
    """The names of the parameters with a row for each of `count` labels, and their first such row.

    A model whose head has other rows before the labels' says how many in `first_label_row`.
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
    names = [name for prefix, layer in heads[-1:] for name, _ in layer.named_parameters(prefix)]
    return dict.fromkeys(names, first_row)


def _sized_by_labels(network: Any) -> list[str]:
    """Detectors have several heads, so this asks which parameters grow with one more label."""
    config = copy.deepcopy(network.config)
    config.num_labels += 1
    with torch.device("meta"):
        larger = dict(type(network)(config).named_parameters(remove_duplicate=False))
    own = network.named_parameters(remove_duplicate=False)
    return [name for name, parameter in own if larger[name].shape != parameter.shape]
