"""Tiny models, saved as the Hub's are, so that tests download nothing."""

import json
import re
import string

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from .harness import ROOT

SPECIAL = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}


def tokenizer():
    """Whole words of the samples, and single characters for all else."""
    files = [path for path in sorted(ROOT.glob("samples/*.*")) if path.stem != "spirals"]
    words = {w for path in files for w in re.findall("[a-z]{2,8}", path.read_text("utf-8").lower())}
    characters = string.ascii_lowercase + string.digits + string.punctuation
    vocabulary = [*SPECIAL.values(), *characters, *(f"##{c}" for c in characters), *sorted(words)]
    core = Tokenizer(models.WordPiece({token: n for n, token in enumerate(vocabulary)}))
    core.normalizer, core.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.BertPreTokenizer()
    core.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    core.decoder = decoders.WordPiece()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
        **{f"{role}_token": token for role, token in SPECIAL.items()},
    )


def encoder(folder, kind="bert", **options):
    words = tokenizer()
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 64, "max_position_embeddings": 200, "pad_token_id": 0}
    sizes |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(words), **sizes | options)
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def image_model(folder):
    import timm

    torch.manual_seed(0)
    folder.mkdir(exist_ok=True)
    save_file(timm.create_model("test_convnext").state_dict(), folder / "model.safetensors")
    settings = {"input_size": [3, 32, 32], "crop_pct": 0.875, "mean": [0.4] * 3, "std": [0.2] * 3}
    settings |= {"num_classes": 1000, "classifier": "head.fc", "first_conv": "stem.0"}
    config = {"architecture": "test_convnext", "num_classes": 1000, "pretrained_cfg": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


#: What stands in for the pretrained model of each option in configs/model/.
MODELS = {"text_encoder": encoder, "image_backbone": image_model}
