"""Loads a transformers model, and refuses arguments that transformers would silently ignore."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from ..errors import UserError, suggestion
from ..pretrained import has_weights
from .blocks import computing_size


def fine_tuning_rate(model: Any) -> float:
    """An AdamW rate that falls with size: 2e-4 for MiniLM, 3e-5 for BERT-base, 1e-5 for large."""
    return min(5e-4, max(1e-5, 2e-4 * (11e6 / computing_size(model)) ** 0.9))


def load_transformer(
    auto_class: Any, folder: Path, pretrained: bool, options: dict[str, Any], **fixed: Any
) -> tuple[Any, set[str]]:
    """The model, in float32 and in training mode, and the names of its new parameters."""
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False, **fixed)
    except ValueError as error:
        raise UserError(f"model.name: transformers cannot read {folder}: {error}") from error
    if type(config) not in auto_class._model_mapping:
        raise UserError(f"model.name is a {config.model_type}, which {auto_class.__name__} lacks.")
    attention = {"attn_implementation": options.pop("attn_implementation", None)}
    for name in options:
        if not hasattr(config, name):
            hint = suggestion(name, config.to_dict(), "model.")
            raise UserError(f"model.{name} is no argument of a {config.model_type} model. {hint}")
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False, **options, **fixed)
    if not pretrained:
        return auto_class.from_config(config, dtype=torch.float32, **attention).train(), set()
    if not has_weights(folder):
        raise UserError(f"{folder} has no weights. To start from scratch: model.pretrained=false.")
    # A file's own dtype may be bfloat16, in which most small updates would round to nothing.
    model, found = auto_class.from_pretrained(
        folder,
        config=config,
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        trust_remote_code=False,
        **attention,
    )
    return model.train(), {*found["missing_keys"], *(key[0] for key in found["mismatched_keys"])}
