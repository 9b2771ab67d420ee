"""Loads a transformers model, and refuses arguments that transformers would silently ignore."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from ..errors import UserError, listing, suggestion
from ..modules.blocks import computing_size
from ..preprocessing.rows import Stats
from ..pretrained import has_weights, weights_digest
from ..terminal import say
from . import memory
from .lora import LoraSettings, add_lora, body_linears

#: Arguments of a model's config, by name.
Options = dict[str, Any]

#: The options that choose a kernel. Any other value could name code on the Hub.
KERNELS = {
    "attn_implementation": ("eager", "sdpa"),
    "experts_implementation": ("eager", "grouped_mm", "batched_mm"),
}
#: Parts of a model's body that many checkpoints lack, since their earlier task did not use them.
OFTEN_ABSENT = ("pooler", "masked_spec_embed", "class_embed", "score_head")


class Loaded(NamedTuple):
    """A pretrained network. A model stores these three fields as attributes of the same names."""

    network: PreTrainedModel
    #: The names of the parameters that the files did not have, each starting with "network.".
    new_parameters: set[str]
    #: The labels of a head that was kept. modules/heads.py matches its rows to the data's labels.
    pretrained_labels: list[str] | None = None


def fine_tuning_rate(model: nn.Module) -> float:
    """Returns AdamW's rate by size: 2e-4 for MiniLM, 3e-5 for BERT-base, 1e-5 for BERT-large.

    LoRA's adapters get 3e-4 at any size.
    """
    if hasattr(model, "peft_config"):
        return 3e-4
    return min(5e-4, max(1e-5, 2e-4 * (11e6 / computing_size(model)) ** 0.9))


def load_transformer(
    auto_class: Any, folder: Path, pretrained: bool, options: Options, outputs: int | None = None
) -> Loaded:
    """Loads a model in float32 and in training mode. `options` are arguments of its config.

    They may also be the fields of LoraSettings.
    """
    lora = LoraSettings.pop_from(options)
    weights = Path(options.pop("base_weights", folder))
    fixed: Options = {"num_labels": outputs} if outputs else {}
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except ValueError as error:
        raise UserError(f"model.name: transformers cannot read {folder}: {error}") from error
    if type(config) not in auto_class._model_mapping:
        raise UserError(
            f"model.name is a {config.model_type} model, which {auto_class.__name__} cannot load."
        )
    if options.get("router_aux_loss_coef") and "CausalLM" not in auto_class.__name__:
        raise UserError("Only the task causal_lm uses model.router_aux_loss_coef. Leave it out.")
    labels = list(map(config.id2label.get, range(config.num_labels)))
    kernels = {name: options.pop(name) for name in KERNELS if name in options}
    config = _configured(folder, config, options, fixed)
    if not pretrained:
        if lora.base_bits:
            raise UserError("model.base_bits needs a pretrained model.")
        model = memory.from_config(auto_class, config, **kernels)
        model.register_load_state_dict_pre_hook(_untie_as_saved)
        if lora.lora_rank:
            add_lora(model, lora, set(), digest=None)
        return Loaded(model.train(), set())
    if not has_weights(weights):
        raise UserError(
            f"{folder} has no weights, or lacks some of their files. Copy them there, or set "
            "model.pretrained=false to train from scratch."
        )
    model, loading_info = auto_class.from_pretrained(
        weights,
        config=config,
        dtype=memory.stored_dtype(weights),
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        trust_remote_code=False,
        use_kernels=False,  # transformers would otherwise fetch code from the Hub, and run it.
        **kernels,
    )
    new = set(loading_info["missing_keys"])
    new.update(name for name, *_ in loading_info["mismatched_keys"])
    _check_body_was_loaded(model, new, folder)
    # In bfloat16, most small updates would round to nothing.
    linears = body_linears(model) if lora.lora_rank else {}
    frozen = {
        layer.weight
        for name, layer in linears.items()
        if type(layer) is nn.Linear and f"{name}.weight" not in new
    }
    memory.to_float32(model, auto_class, new, frozen)
    if lora.lora_rank:
        model.stored_dtype = memory.stored_dtype(weights)
        add_lora(model, lora, new, weights_digest(weights))
    kept_labels = labels if len(labels) == outputs else None
    return Loaded(model.train(), {f"network.{name}" for name in new}, kept_labels)


def _untie_as_saved(model: nn.Module, saved: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Unties the parameters that the checkpoint holds different values for.

    A config may tie weights that the pretrained files keep apart, as Flan-T5's does. Loading a
    checkpoint would then write two different tensors into one parameter.
    """
    first_names: dict[nn.Parameter, str] = {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        first = saved.get(prefix + first_names.setdefault(parameter, name))
        current = saved.get(prefix + name)
        if current is None or first is None or current.data_ptr() == first.data_ptr():
            continue
        if not torch.equal(current, first):
            layer, _dot, attribute = name.rpartition(".")
            separate = nn.Parameter(torch.empty_like(parameter), parameter.requires_grad)
            setattr(model.get_submodule(layer), attribute, separate)


def _configured(
    folder: Path, stored: PreTrainedConfig, options: Options, fixed: Options
) -> PreTrainedConfig:
    """Returns the config with the options set. A composite model keeps many in its text config."""
    text = stored if stored.is_encoder_decoder else stored.get_text_config()
    for name in options:
        if not (hasattr(stored, name) or hasattr(text, name)):
            hint = suggestion(name, stored.to_dict() | text.to_dict(), "model.")
            raise UserError(
                f"model.{name} is not an argument of a {stored.model_type} model. {hint}"
            )
    outer = {name: value for name, value in options.items() if hasattr(stored, name)}
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False, **outer, **fixed)
    for name in options.keys() - outer.keys():
        setattr(config.get_text_config(), name, options[name])
    _drop_hub_kernels(config)
    return config


def _drop_hub_kernels(config: PreTrainedConfig) -> None:
    """Clears any kernel that transformers would fetch, since a config.json may be a stranger's."""
    for name, built_in in KERNELS.items():
        if getattr(config, f"_{name}", None) not in (None, *built_in):
            setattr(config, f"_{name}", None)
    for name in config.sub_configs:
        sub_config = getattr(config, name, None)
        if hasattr(sub_config, "sub_configs"):
            _drop_hub_kernels(sub_config)


def _check_body_was_loaded(model: PreTrainedModel, new: set[str], folder: Path) -> None:
    """Reports the body's weights that the files lack. transformers would randomise and log them."""
    body = set(model.base_model.parameters())
    absent = {
        name: parameter.numel()
        for name, parameter in model.named_parameters()
        if name in new and parameter in body and not any(part in name for part in OFTEN_ABSENT)
    }
    if not absent:
        return
    fraction = sum(absent.values()) / sum(parameter.numel() for parameter in body)
    finding = f"{folder} has no weights that fit {fraction:.1%} of the model: {listing(absent, 3)}."
    if fraction > 0.1:
        raise UserError(
            f"{finding} Check model.name and the other model keys. To train from scratch, set "
            "model.pretrained=false."
        )
    say(f"Warning: {finding} Those start from random values.")


def grow_embeddings(network: PreTrainedModel, stats: Stats) -> None:
    """Adds rows for tokens that were added to the tokenizer. Each starts as the mean row."""
    vocabulary, highest_token = stats.get("vocabulary", 0), stats.get("highest_token", 0)
    known = len(network.get_input_embeddings().weight)
    if known >= vocabulary:
        return
    head = network.get_output_embeddings()
    if head is not None and head.weight is not network.get_input_embeddings().weight:
        network.config.tie_word_embeddings = False  # Otherwise resizing would tie the two.
    network.resize_token_embeddings(vocabulary, mean_resizing=False)
    for layer in filter(None, (network.get_input_embeddings(), network.get_output_embeddings())):
        layer.weight.data[known:] = layer.weight.data[:known].mean(0)
        if highest_token >= known:
            layer.weight.requires_grad_()  # LoRA has frozen it, but the new rows must learn.
