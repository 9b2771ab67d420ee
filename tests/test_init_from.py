"""A run that starts from another never scores rows that any of its ancestors trained on."""

import random
import shutil

import pytest
from probes import batches
from test_folders import picture

from tests.harness import Command, read_csv, read_json, read_scores, start, train, write_csv

ROWS = [(f"r{n}", n, f"g{n // 4}", "ab"[n % 2]) for n in range(400)]
HELD_OUT = ("validation", "test")


def begin(folder, name, rows, *options):
    write_csv(folder / f"{name}.csv", [("name", "x", "shop", "label"), *rows])
    common = (f"data.path={name}.csv", "data.columns.ignore=[name]", "trainer.max_steps=1")
    return start(folder, "tabular", name, *common, *options)


def run(folder, name, rows, *options):
    """Each row's split, by the row's name."""
    begin(folder, name, rows, *options).succeeds()
    listed = read_csv(folder / name / "splits.csv")
    return {row[0]: own["split"] for row, own in zip(rows, listed, strict=False)}


def shuffled(rows, seed=0):
    return random.Random(seed).sample(rows, len(rows))


def warnings(folder, name):
    return " ".join(read_json(folder / name / "data_report.json")["warnings"])


def test_rows_keep_their_splits_through_three_generations(tmp_path):
    first = run(tmp_path, "first", ROWS[:200])
    second = run(tmp_path, "second", shuffled(ROWS[100:300]), "init_from=first")
    shutil.rmtree(tmp_path / "first")
    resaved = [(name, f"{x}.0", shop.upper(), label) for name, x, shop, label in shuffled(ROWS)]
    options = ("init_from=second", "data.split.seed=5", "trainer.devices=2")
    third = run(tmp_path, "third", resaved, *options)
    assert all(second[name] == first[name] for name in first.keys() & second.keys())
    assert (first | second).items() <= third.items()
    assert [list(third.values()).count(split) for split in HELD_OUT] == [40, 40]
    assert "cannot be known" not in warnings(tmp_path, "third")

    shutil.rmtree(tmp_path / "second")
    Command(tmp_path, "evaluate", "run_dir=third").succeeds()
    metrics = read_json(tmp_path / "third/metrics.json")
    assert read_scores(tmp_path / "third/evaluation.json") == pytest.approx(metrics, abs=1e-6)
    assert run(tmp_path, "third", resaved, *options, "trainer.max_steps=2", "extend=true") == third


def test_new_rows_follow_their_group_even_if_its_old_rows_are_gone(tmp_path):
    first = run(tmp_path, "first", ROWS[::2] + ROWS[1:8:2], "data.columns.group=shop")
    second = run(
        tmp_path, "second", ROWS[1::2] + ROWS[:8:2], "data.columns.group=shop", "init_from=first"
    )
    assert all(second[f"r{n + 1}"] == first[f"r{n}"] for n in range(0, 400, 2))


def test_an_edited_row_is_known_by_its_id(tmp_path):
    first = run(tmp_path, "first", ROWS[:200], "data.columns.id=name")
    edited = [(name, x + 1000 * (x < 100), *rest) for name, x, *rest in shuffled(ROWS)]
    second = run(tmp_path, "second", edited, "data.columns.id=name", "init_from=first")
    assert first.items() <= second.items()


def test_a_given_test_file_loses_the_rows_that_were_trained_on(tmp_path):
    first = run(tmp_path, "first", ROWS[:200])
    write_csv(tmp_path / "test.csv", [("name", "x", "shop", "label"), *ROWS[150:250]])
    run(tmp_path, "second", ROWS[:150], "data.test_path=test.csv", "init_from=first")
    given = [row["split"] for row in read_csv(tmp_path / "second/splits.csv")[150:]]
    assert given == ["dropped" if first.get(row[0]) == "train" else "test" for row in ROWS[150:250]]
    Command(tmp_path, "evaluate", "run_dir=second").succeeds()


def test_a_split_by_time_never_reaches_back_into_trained_rows(tmp_path):
    options = ("data.split.by=time", "data.columns.time=x")
    run(
        tmp_path,
        "first",
        ROWS[:300],
        *options,
        "data.split.test=0.01",
        "data.split.validation=0.01",
    )
    second = run(tmp_path, "second", ROWS[:340], *options, "init_from=first")
    assert [name for name in second if second[name] in HELD_OUT] == [r[0] for r in ROWS[294:340]]


def test_what_cannot_be_honoured_is_refused(tmp_path):
    run(tmp_path, "first", ROWS, "data.split.test=0")
    assert "data.split.test=0" in begin(tmp_path, "a", ROWS, "init_from=first").is_refused()
    assert (
        "Folds" in begin(tmp_path, "b", ROWS, "init_from=first", "data.split.folds=3").is_refused()
    )


def test_the_reports_say_where_it_cannot_be_known(tmp_path):
    run(tmp_path, "first", ROWS[:200])
    shutil.copy(tmp_path / "first/checkpoints/best.ckpt", tmp_path / "alone.ckpt")
    run(tmp_path, "copied", ROWS, "init_from=alone.ckpt")
    run(
        tmp_path,
        "grandchild",
        [*ROWS, *((f"n{n}", -n, "g", "a") for n in range(1, 50))],
        "init_from=copied",
    )
    run(
        tmp_path, "rescaled", [(name, x + 0.5, *rest) for name, x, *rest in ROWS], "init_from=first"
    )
    for name in ("copied", "grandchild", "rescaled"):
        assert "cannot be known" in warnings(tmp_path, name)
        assert "cannot be known" in (tmp_path / name / "report.html").read_text("utf-8")


def test_a_run_of_format_1_is_known_by_its_data_or_else_by_its_row_numbers(tmp_path):
    first = run(tmp_path, "first", ROWS[:200])
    (tmp_path / "first/lineage.parquet").unlink()
    assert first.items() <= run(tmp_path, "a", shuffled(ROWS), "init_from=first").items()
    assert "cannot be known" not in warnings(tmp_path, "a")
    (tmp_path / "first.csv").unlink()
    assert first.items() <= run(tmp_path, "b", ROWS, "init_from=first").items()
    assert "cannot be known" in warnings(tmp_path, "b")


def test_a_stream_skips_what_an_earlier_run_held_out(lab):
    first = run(lab, "first", ROWS)
    options = ("data.streaming=true", "data.stream_head=100", "data.batch_size=20")
    options += ("task._target_=probes.TableProbe", "trainer.max_steps=40", "init_from=first")
    run(lab, "second", shuffled(ROWS), *options)
    trained = {f"r{x:.0f}" for rows in batches(lab).values() for x in rows}
    assert trained == {name for name, split in first.items() if split == "train"}


def test_images_are_known_at_another_size_and_under_other_names(tmp_path):
    def splits(name, count, *options):
        for number in range(count):
            (folder := tmp_path / f"{name}-photos" / "ab"[number % 2]).mkdir(
                parents=True, exist_ok=True
            )
            picture(number).save(folder / f"{name}-{number}.png")
        train(tmp_path, "digits", name, f"data.path={name}-photos", "trainer.max_steps=1", *options)
        return {
            r["row"].rpartition("-")[2]: r["split"]
            for r in read_csv(tmp_path / name / "splits.csv")
        }

    first = splits("first", 40)
    assert first.items() <= splits("second", 60, "init_from=first", "preprocessor.size=16").items()


def test_the_items_of_a_torch_dataset_are_known_too(tmp_path):
    points = [(n, -n, n % 2) for n in range(200)]

    def splits(name, rows, *options):
        path = write_csv(tmp_path / f"{name}.csv", [("x", "y", "label"), *rows])
        train(tmp_path, "custom", name, f"data.path={path}", "trainer.max_steps=1", *options)
        listed = read_csv(tmp_path / name / "splits.csv")
        return {row: own["split"] for row, own in zip(rows, listed, strict=True)}

    first = splits("first", points[:120])
    assert first.items() <= splits("second", shuffled(points), "init_from=first").items()
