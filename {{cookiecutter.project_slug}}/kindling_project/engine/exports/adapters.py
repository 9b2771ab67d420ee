"""Exports a LoRA model, merged into its base or as an adapter that peft loads."""

import copy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from ..errors import UserError
from ..modules.task import BaseTask

#: peft's name for each kind of head, by which its Auto classes load an adapter.
TASK_TYPES = (
    ("SequenceClassification", "SEQ_CLS"),
    ("TokenClassification", "TOKEN_CLS"),
    ("ConditionalGeneration", "SEQ_2_SEQ_LM"),
    ("CausalLM", "CAUSAL_LM"),
    ("LMHeadModel", "CAUSAL_LM"),
)


def has_adapters(task: BaseTask) -> bool:
    return hasattr(getattr(task.model, "network", None), "peft_config")


def _make_plain(network: nn.Module) -> None:
    for layer in network.modules():
        if make_plain := getattr(layer, "make_plain", None):
            make_plain()
    if base := getattr(network, "base_weights", None):
        base.names = set()


def merge(network: nn.Module) -> None:
    """Adds the adapters to the base's weights, and removes them."""
    _make_plain(network)
    for parent in list(network.modules()):
        for name, layer in parent.named_children():
            if hasattr(layer, "get_base_layer"):
                layer.merge()  # type: ignore[operator]
                setattr(parent, name, layer.get_base_layer())  # type: ignore[operator]
    for name in ("peft_config", "_hf_peft_config_loaded"):
        vars(network).pop(name, None)


def round_to_stored_type(network: nn.Module) -> None:
    """Rounds the weights to the type of the base's files. They stay float32 until saved."""
    for parameter in network.parameters():
        parameter.copy_(parameter.to(getattr(network, "stored_dtype", torch.float32)))


def save_and_run(
    task: BaseTask, folder: Path, base: dict[str, Any], weights: str, probe: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Saves the adapter, loads it with peft onto the base in `weights`, and returns its outputs."""
    import peft

    network = task.model.network
    state = network.state_dict()
    if state.pop("base_digest", None) is None or any(".base_layer." in name for name in state):
        raise UserError("This run's base is not a pretrained model's any more. Use format=native.")
    # peft stores a layer that was trained in full, such as a head, beside the adapters.
    whole = {name.rpartition(".")[0] for name in state if ".lora_" not in name}
    config = copy.deepcopy(network.peft_config["default"])
    config.base_model_name_or_path, config.revision = base["name"], base["revision"]
    config.modules_to_save, config.inference_mode = sorted(whole) or None, True
    config.task_type = next(
        (kind for end, kind in TASK_TYPES if end in type(network).__name__), None
    )
    config.save_pretrained(folder)
    named = {f"base_model.model.{k.replace('.default.', '.')}": v.clone() for k, v in state.items()}
    save_file(named, folder / "adapter_model.safetensors", {"format": "pt"})
    network.config.save_pretrained(folder)

    _make_plain(network)
    options = {"config": network.config, "dtype": torch.float32, "ignore_mismatched_sizes": True}
    reloaded = type(network).from_pretrained(weights, use_kernels=False, **options)
    own = dict(network.named_parameters())
    for name, parameter in reloaded.named_parameters():  # A base in four bits has been rounded.
        layer, _, kind = name.rpartition(".")
        if (rounded := own.get(f"{layer}.base_layer.{kind}")) is not None:
            parameter.copy_(rounded)
    task.model.network = peft.PeftModel.from_pretrained(reloaded, folder).eval()
    return task.portable(probe)
