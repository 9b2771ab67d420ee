"""The settings of an audio model's config that a run changes by default."""

from pathlib import Path

from transformers import AutoConfig

#: Under FSDP, ranks that skip different layers would hang. SpecAugment's masks differ with the
#: number of devices, and wav2vec2 masks at least two spans of 0.2 seconds, or most of a word.
STEADY = {"layerdrop": 0.0, "encoder_layerdrop": 0.0, "apply_spec_augment": False}


def steady_settings(name: Path) -> dict[str, object]:
    """Returns the arguments that turn off layer drop and SpecAugment, if the model has them."""
    config = AutoConfig.from_pretrained(name, trust_remote_code=False).to_dict()
    return {key: value for key, value in STEADY.items() if key in config}
