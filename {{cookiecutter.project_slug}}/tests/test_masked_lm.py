import pytest
import torch

from kindling_project.engine.text import enable_packing
from kindling_project.models.text import MaskFiller
from kindling_project.tasks.masked_lm import MaskingPreprocessor

from . import tiny

TEXTS = [" ".join("abcdefghij" * repeats) for repeats in (2, 10, 4)]


def test_masks_are_fresh_in_training_and_fixed_in_evaluation(tmp_path):
    preprocessor = MaskingPreprocessor(tiny.encoder(tmp_path), 128, 0.15)

    def masked(training, seed):
        return tiny.rows(preprocessor, training, (seed,), text=TEXTS)[1]

    assert torch.equal(masked(False, 0)["input_ids"], masked(False, 1)["input_ids"])
    assert torch.equal(masked(True, 0)["input_ids"], masked(True, 0)["input_ids"])
    batches = [masked(True, seed) for seed in range(50)]
    assert len({tuple(batch["label_positions"].tolist()) for batch in batches}) == 50
    assert {len(batch["label_positions"]) for batch in batches} == {3 + 15 + 6}
    assert min(batch["labels"].min() for batch in batches) >= len(tiny.SPECIAL)
    shown = torch.cat([batch["input_ids"].flatten()[batch["label_positions"]] for batch in batches])
    assert (shown == preprocessor.mask_id).double().mean() == pytest.approx(0.8, abs=0.04)


def test_picked_logits_are_those_of_the_stock_model(tmp_path):
    folder = tiny.encoder(tmp_path, initializer_range=0.2)
    model = enable_packing(MaskFiller(folder), {"max_length": 128}).eval()
    assert model.offset == 0
    batch = tiny.rows(MaskingPreprocessor(folder, 128, 0.15), text=TEXTS)[1]
    packed, model.offset = model(batch), None
    torch.testing.assert_close(packed, model(batch), atol=1e-4, rtol=1e-4)
