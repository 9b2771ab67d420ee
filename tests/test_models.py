"""A model means the same when it is reopened, and the usual Hub models load."""

import json
import shutil

import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file

from kindling_project.engine import pretrained
from kindling_project.engine.errors import UserError
from kindling_project.engine.hub.loading import grow_embeddings
from kindling_project.engine.modules import heads
from kindling_project.engine.text import enable_packing, pack, packed_positions
from kindling_project.engine.vision import GridPool
from kindling_project.models.generative import CausalLanguageModel, Translator
from kindling_project.models.text import TextClassifier, WordClassifier
from tests import tiny
from tests.harness import ROOT, Command, read_csv, read_scores, start, train, weights, write_csv

STATS = {"max_length": 190}
SEQUENCES = [np.random.default_rng(n).integers(5, 300, n) for n in (90, 40, 30, 9)]
MARIAN_SIZES = ("layers", "attention_heads", "ffn_dim")
MAMBA = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 8}


def packed(sequences):
    batch = pack(input_ids=sequences)
    targets = packed_positions(batch, [np.arange(1, len(own)) for own in sequences])
    return batch | {"label_positions": targets - 1, "labels": batch["input_ids"].flatten()[targets]}


def losses_alone(network):
    logits = [network(torch.tensor(own)[None]).logits[0, :-1] for own in SEQUENCES]
    labels = torch.tensor(np.concatenate([own[1:] for own in SEQUENCES]))
    return torch.nn.functional.cross_entropy(torch.cat(logits), labels, reduction="none")


@pytest.mark.parametrize(
    ("kind", "options", "packs"),
    [
        ("llama", {}, True),
        ("gemma2", {"head_dim": 16}, False),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, False),
        ("falcon_h1", MAMBA | {"mamba_chunk_size": 16}, False),
    ],
)
def test_a_reopened_model_has_the_loss_that_it_was_trained_with(tmp_path, kind, options, packs):
    folder = tiny.decoder(tmp_path, kind, num_key_value_heads=2, **options)
    trained = CausalLanguageModel(folder).eval()
    for parameter in trained.parameters():
        parameter.data *= 10 if parameter.ndim > 1 else 1
    reopened = enable_packing(CausalLanguageModel(folder, pretrained=False), STATS).eval()
    reopened.load_state_dict(trained.state_dict())
    assert (reopened.offset is not None) == packs
    expected = losses_alone(trained.network)
    torch.testing.assert_close(reopened(packed(SEQUENCES)), expected, atol=2e-3, rtol=1e-3)


def test_the_smallest_leak_between_rows_turns_packing_off(tmp_path):
    model = CausalLanguageModel(tiny.decoder(tmp_path))
    layer = model.network.base_model.layers[0].mlp
    layer.register_forward_hook(lambda _, inputs, output: output + 1e-9 * inputs[0].cumsum(1))
    assert enable_packing(model, STATS).offset is None


@pytest.mark.parametrize("packs", [True, False])
def test_the_balancing_loss_is_that_of_each_row_alone(tmp_path, packs):
    folder = tiny.decoder(tmp_path, "mixtral", num_local_experts=4, num_key_value_heads=2)
    model = CausalLanguageModel(folder, router_aux_loss_coef=5.0)
    assert not packs or enable_packing(model, STATS).offset is not None
    rows = [torch.tensor(own)[None] for own in SEQUENCES]
    sums = [model.network(row, labels=row).loss * (row.numel() - 1) for row in rows]
    torch.testing.assert_close(model(packed(SEQUENCES)).sum(), sum(sums))
    torch.testing.assert_close(model.eval()(packed(SEQUENCES)), losses_alone(model.network))


def test_a_composite_model_loads_by_its_text_config(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 400, "num_hidden_layers": 2, "num_key_value_heads": 2}
    vision = sizes | {"num_hidden_layers": 1, "image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(
        text_config=text | {"head_dim": 8}, vision_config=vision, mm_tokens_per_image=4
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    model = enable_packing(CausalLanguageModel(tmp_path, attention_dropout=0.25), STATS).eval()
    assert model.text_config.attention_dropout == 0.25
    torch.testing.assert_close(model(packed(SEQUENCES)), losses_alone(model.network))


def test_a_kept_head_follows_the_labels_names(tmp_path):
    names = {0: "O", 1: "B-PER", 2: "I-PER"}
    folder = tiny.encoder(tmp_path, head="ForTokenClassification", id2label=names)
    stored = load_file(folder / "model.safetensors")["classifier.weight"]

    model = WordClassifier(folder, 3)
    heads.order_pretrained_head(model, ["B-PER", "I-PER", "O"])
    assert torch.equal(model.network.classifier.weight, stored[[1, 2, 0]])
    assert not model.new_parameters

    model = WordClassifier(folder, 3)
    heads.order_pretrained_head(model, ["B-LOC", "I-LOC", "o"])
    same = (model.network.classifier.weight[:, None] == stored).all(2)
    assert same.nonzero().tolist() == [[2, 0]]
    assert "network.classifier.weight" in model.new_parameters


@pytest.mark.parametrize("labels", ["bcd", "abcd"])
def test_init_from_keeps_each_class_its_row(tmp_path, labels):
    for name, classes in (("first", "abc"), ("second", labels)):
        rows = [(f"{name}{n}", n, classes[n % len(classes)]) for n in range(60)]
        write_csv(tmp_path / f"{name}.csv", [("id", "x", "label"), *rows])
    options = ("trainer.max_epochs=1", "data.columns.id=id", "model.width=8")
    train(tmp_path, "tabular", "a", "data.path=first.csv", *options)
    frozen = ("init_from=a", "optimizer.lr=0", "data.split.validation=0", "data.split.test=0")
    train(tmp_path, "tabular", "b", "data.path=second.csv", *options, *frozen)
    before, after = (weights(tmp_path / run, "best")["model.head.weight"] for run in "ab")
    for label in "bc":
        assert torch.equal(after[labels.index(label)], before["abc".index(label)])
    assert not (after[-1] == before).any()


def test_a_download_that_lacks_a_shard_is_not_complete(tmp_path):
    model = transformers.AutoModel.from_pretrained(tiny.encoder(tmp_path / "whole"))
    model.save_pretrained(tmp_path / "sharded", max_shard_size="40KB")
    assert pretrained.has_weights(tmp_path / "sharded")
    max((tmp_path / "sharded").glob("*.safetensors")).unlink()
    assert not pretrained.has_weights(tmp_path / "sharded")


def test_a_body_without_weights_is_refused(tmp_path):
    file = tiny.encoder(tmp_path) / "model.safetensors"
    save_file({k: v for k, v in load_file(file).items() if "layer.1" not in k}, file)
    with pytest.raises(UserError, match="has no weights that fit"):
        TextClassifier(tmp_path, 2)


def test_a_config_cannot_name_a_kernel_on_the_hub(tmp_path):
    file = tiny.encoder(tmp_path) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"_attn_implementation": "a/b"}))
    assert TextClassifier(tmp_path, 2, False).network.config._attn_implementation == "sdpa"
    assert not TextClassifier(tmp_path, 2).network.use_kernels


@pytest.mark.parametrize(
    ("experiment", "make", "options"),
    [
        ("causal_lm", tiny.decoder, ["model.lora_rank=2", "task.max_new_tokens=2"]),
        ("seq2seq", tiny.translator, ["task.max_new_tokens=2"]),
        ("text_classification", tiny.encoder, []),
    ],
)
def test_the_embeddings_grow_for_an_added_token(tmp_path, experiment, make, options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(make(tmp_path / "model"))
    tokenizer.add_tokens(["<sku>", "<unused>"])
    tokenizer.save_pretrained(tmp_path / "model")
    names = ("text", "label") if experiment == "text_classification" else ("prompt", "response")
    rows = [(f"<sku> {n}", f"<sku> {n % 2}") for n in range(30)]
    write_csv(tmp_path / "rows.csv", [names, *rows])
    options = [*options, "model.name=model", "data.path=rows.csv", "trainer.max_epochs=2"]
    start(tmp_path, experiment, "run", *options).succeeds()
    table = next(own for own in weights(tmp_path / "run").values() if len(own) == len(tokenizer))
    assert not torch.equal(table[-1], table[-2])  # both started as the mean row
    if experiment != "causal_lm":  # A LoRA run needs its base.
        shutil.rmtree(tmp_path / "model")
    Command(tmp_path, "predict", "run_dir=run", "input=rows.csv", "output=out.csv").succeeds()
    assert [row["error"] for row in read_csv(tmp_path / "out.csv")] == [""] * 30


@pytest.mark.parametrize("size", [(16, 16), (14, 9), (3, 5), (1, 1)])
def test_grid_pooling_is_adaptive_pooling(size):
    features = torch.randn(2, 3, *size)
    torch.testing.assert_close(GridPool(4)(features), torch.nn.AdaptiveAvgPool2d(4)(features))


def test_weights_that_only_the_config_ties_stay_apart_when_reopened(tmp_path):
    file = tiny.translator(tmp_path) / "model.safetensors"
    stored = load_file(file)
    save_file(stored | {"lm_head.weight": torch.randn_like(stored["shared.weight"])}, file)
    trained, reopened = Translator(tmp_path), Translator(tmp_path, pretrained=False)
    for model in (trained, reopened):
        grow_embeddings(model.network, {"vocabulary": len(stored["shared.weight"]) + 1})
    reopened.load_state_dict(trained.state_dict())
    torch.testing.assert_close(reopened.state_dict(), trained.state_dict())
    assert not torch.equal(reopened.network.lm_head.weight, reopened.network.shared.weight)


def test_a_marian_model_trains_and_predicts_from_the_runs_own_files(tmp_path):
    (folder := tmp_path / "model").mkdir()
    texts = (ROOT / "samples/replies.jsonl").read_text().splitlines()
    for side in ("source", "target"):
        with (folder / f"{side}.spm").open("wb") as file:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(texts), model_writer=file, vocab_size=80, minloglevel=2
            )
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "source.spm"))
    vocabulary = {pieces.id_to_piece(n): n for n in range(80)} | {"<pad>": 80}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    sizes = {f"{side}_{size}": 2 for side in ("encoder", "decoder") for size in MARIAN_SIZES}
    tokens = {"pad_token_id": 80, "decoder_start_token_id": 80, "eos_token_id": 2}
    config = transformers.MarianConfig(vocab_size=81, d_model=8, **sizes, **tokens)
    transformers.MarianMTModel(config).save_pretrained(folder)
    options = ("model.name=model", "trainer.max_epochs=1", "task.max_new_tokens=3")
    scores = train(tmp_path, "seq2seq", "run", *options)
    shutil.rmtree(folder)
    Command(tmp_path, "evaluate", "run_dir=run").succeeds()
    assert read_scores(tmp_path / "run/evaluation.json") == pytest.approx(scores)
