import datetime

import numpy as np
import pytest

from .harness import Command, read_csv, read_json, train, write_csv


def test_a_number_is_learnt_from_numbers_categories_dates_and_gaps(tmp_path):
    random, rows = np.random.default_rng(0), []
    for _ in range(1000):
        size, shop = random.uniform(0, 10), random.choice(["north", "south"])
        day = datetime.date(2024, 1, 1) + datetime.timedelta(int(random.integers(300)))
        known = random.random() > 0.1
        price = (
            500 + (10 * size if known else -50) + 40 * (shop == "north") + 60 * (day.weekday() > 4)
        )
        rows.append((size if known else "?", shop, day, price + random.normal()))
    write_csv(tmp_path / "d.csv", [("size", "shop", "day", "price"), *rows])
    scores = train(
        tmp_path,
        "tabular",
        "run",
        "data.path=d.csv",
        "data.columns.label=price",
    )
    assert scores["test/r2"] > 0.97
    details = read_json(tmp_path / "run/data_report.json")["details"]
    assert [details[kind] for kind in ("numbers", "dates", "categories")] == [
        ["size"],
        ["day"],
        ["shop"],
    ]

    # Another order, spelling and separator; a new category; a cell that is no number.
    new = [
        ("Day", "Shop", "Size"),
        ("13.04.2024", "NORTH", "5,0"),
        ("15.04.2024", "east", "2,5"),
        ("15.04.2024", "south", "big"),
    ]
    write_csv(tmp_path / "new.csv", new, delimiter=";")
    Command(tmp_path, "predict", "run_dir=run", "input=new.csv", "output=out.csv").succeeds()
    saturday, unknown_shop, bad = read_csv(tmp_path / "out.csv")
    assert float(saturday["prediction"]) == pytest.approx(650, abs=20)
    assert float(unknown_shop["prediction"]) == pytest.approx(545, abs=45)
    assert (bad["prediction"], bad["error"]) == ("", "size is not a number: 'big'")


def test_columns_that_give_the_target_away_are_reported(tmp_path):
    numbers = np.random.default_rng(0).integers(0, 500, (300, 3))
    rows = [(a, b, c, (a + b) ** 2, a + b) for a, b, c in numbers]
    write_csv(tmp_path / "d.csv", [("a", "b", "c", "square", "label"), *rows])
    Command(tmp_path, "prepare", "+experiment=tabular", "data.path=d.csv", "run_dir=run").succeeds()
    assert read_json(tmp_path / "run/data_report.json")["details"]["leaks"] == [
        ["square"],
        ["a", "b"],
    ]
