"""A torch Dataset's fingerprint follows its contents, however it holds them, and not its place."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from reading import module
from torch.utils.data import Dataset, Subset

ROWS = 300


class Holder(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        return torch.zeros(1)


class Lazy(Holder):
    def __getitem__(self, row):
        return Path(self.rows).read_text().split()[row]


FORMS = {
    "frame": lambda words: Holder(pd.DataFrame({"word": words})),
    "texts": Holder,
    "records": lambda words: Holder([{"word": word} for word in words]),
    "mapping": lambda words: Holder({"words": words}),
    "subset": lambda words: Subset(Holder(words), range(ROWS)),
}


def held(source, form):
    return FORMS[form](Path(source).read_text().split())


def fingerprint(folder, target, path=None, **arguments):
    dataset = {"_target_": f"test_torch_datasets.{target}", **arguments}
    return module(None, path, folder, dataset=dataset).fingerprint


def write_words(file, changed=()):
    file.write_text(" ".join("dog" if row in changed else "cat" for row in range(ROWS)))
    return str(file)


@pytest.mark.parametrize("form", FORMS)
def test_one_changed_row_is_noticed(tmp_path, form):
    found = [
        fingerprint(tmp_path, "held", source=write_words(tmp_path / "a", changed), form=form)
        for changed in ([], [], [4])
    ]
    assert found[0] == found[1] != found[2]


def test_so_is_one_in_a_file_that_is_read_lazily_but_not_its_move(tmp_path):
    path = write_words(tmp_path / "words.txt")
    before = fingerprint(tmp_path, "Lazy", path, rows=path)
    moved = str(shutil.copy(path, tmp_path / "moved.txt"))
    assert fingerprint(tmp_path, "Lazy", moved, rows=moved) == before
    write_words(tmp_path / "words.txt", [4])
    assert fingerprint(tmp_path, "Lazy", path, rows=path) != before


def test_items_from_elsewhere_are_sampled(tmp_path):
    before = fingerprint(tmp_path, "Lazy", rows=write_words(tmp_path / "a"))
    assert fingerprint(tmp_path, "Lazy", rows=write_words(tmp_path / "a", range(99))) != before
