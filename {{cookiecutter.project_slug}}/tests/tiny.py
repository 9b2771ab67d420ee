"""Tiny models, saved as the Hub's are, so that tests download nothing."""

import json
import re
import string

import numpy as np
import pyarrow as pa
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from kindling_project.engine.preprocessing.encoding import Encoder
from kindling_project.engine.preprocessing.rows import Examples, Rows

from .harness import ROOT

SPECIAL = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
TEMPLATE = (
    "{% for m in messages %}[CLS] {{ m.role[0] }} : {{ m.content }} [SEP] {% endfor %}"
    "{% if add_generation_prompt %}[CLS] a : {% endif %}"
)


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
        eos_token="[SEP]",
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
        **{f"{role}_token": token for role, token in SPECIAL.items()},
    )


def encoder(folder, kind="bert", head="", **options):
    words = tokenizer()
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 64, "max_position_embeddings": 200, "pad_token_id": 0}
    sizes |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(words), **sizes | options)
    torch.manual_seed(0)
    getattr(transformers, f"AutoModel{head}").from_config(config).save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def decoder(folder, kind="llama", chat=True, **options):
    encoder(folder, kind, "ForCausalLM", eos_token_id=3, bos_token_id=2, **options)
    if chat:
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def translator(folder):
    sizes = {"d_kv": 16, "d_ff": 64, "num_layers": 2, "dropout_rate": 0.0}
    return encoder(folder, "t5", "ForSeq2SeqLM", eos_token_id=3, decoder_start_token_id=0, **sizes)


def rows(preprocessor, training=False, seed=(0,), **columns):
    """The encoded rows, and a batch of those that are usable."""
    count = len(next(iter(columns.values())))
    table = pa.table(
        {"row": list(map(str, range(count))), "reason": pa.nulls(count, pa.string()), **columns}
    )
    encoder = Encoder(preprocessor, preprocessor.survey(table))
    encoded = encoder.encode(table)
    usable = np.flatnonzero(encoded["reason"].is_null())
    return encoded.to_pydict(), encoder.collate(Rows(Examples(encoded), usable, training, seed))


def image_model(folder, architecture="test_convnext"):
    import timm

    torch.manual_seed(0)
    folder.mkdir(exist_ok=True)
    network = timm.create_model(architecture)
    save_file(network.state_dict(), folder / "model.safetensors")
    settings = {"input_size": [3, 32, 32], "crop_pct": 0.875, "mean": [0.4] * 3, "std": [0.2] * 3}
    for key in ("num_classes", "classifier", "first_conv"):
        settings[key] = network.pretrained_cfg[key]
    config = {"architecture": architecture, "num_classes": 1000, "pretrained_cfg": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def listener(folder, kind="wav2vec2", **options):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 32, "classifier_proj_size": 16, "num_conv_pos_embeddings": 16}
    sizes |= {"conv_dim": (16, 16), "conv_kernel": (64, 16), "conv_stride": (32, 8)}
    sizes |= {"num_conv_pos_embedding_groups": 2}
    sizes |= {f"{part}_dropout": 0.0 for part in ("hidden", "attention", "activation", "final")}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes | options)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    return folder


def recognizer(folder):
    """A CTC model that writes capitals."""
    vocabulary = ["<pad>", "<s>", "</s>", "<unk>", "|", "'", *string.ascii_uppercase]
    listener(folder, vocab_size=len(vocabulary))
    config = transformers.AutoConfig.from_pretrained(folder)
    transformers.AutoModelForCTC.from_config(config).save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({c: n for n, c in enumerate(vocabulary)}))
    transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json").save_pretrained(folder)
    return folder


#: What stands in for the pretrained model of each option in configs/model/.
MODELS = dict.fromkeys(("text_encoder", "mask_filler", "word_classifier"), encoder)
MODELS |= {"image_backbone": image_model, "causal_lm": decoder, "translator": translator}
MODELS |= {"detector": image_model, "audio_encoder": listener, "fusion": encoder}
MODELS |= {"text_embedder": encoder, "segmenter": image_model, "recognizer": recognizer}
