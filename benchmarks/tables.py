"""Tables and forecasts beside gradient boosting: python tables.py DATA [SET ...]

All sides get Kindling's splits, use their defaults, and run as whole commands.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import header, python, row, script
from sklearn import datasets, metrics
from training import printed

BIKES = ["data.columns.label=cnt", "data.columns.ignore=[casual,registered,instant]"]
BUNDLED = ("breast_cancer", "digits", "wine", "diabetes")


def settings(name: str, data: Path, folder: Path) -> list[str]:
    if name == "adult":
        return [f"data.path={data}/adult", "data.columns.label=target"]
    if name == "bike_sharing":
        return [f"data.path={data}/bike_sharing/hour.csv", *BIKES]
    getattr(datasets, f"load_{name}")(as_frame=True).frame.to_csv(folder / "rows.csv", index=False)
    kind = "regression" if name == "diabetes" else "classes"
    return [f"data.path={folder}/rows.csv", "data.columns.label=target", f"data.target={kind}"]


def read_splits(is_regression: bool) -> list[tuple[pd.DataFrame, pd.Series]]:
    names = ("train", "validation", "test")
    rows = pd.concat({name: pd.read_csv(f"run/splits/{name}.csv") for name in names})
    labels = rows.pop("label")
    if not is_regression:
        labels = labels.astype(str).str.rstrip(".")
    rows = rows.drop(columns=["id"], errors="ignore")
    for name in rows.select_dtypes(exclude="number"):
        if name == "dteday":
            rows[name] = pd.to_datetime(rows[name]).astype("int64")
        else:
            rows[name] = rows[name].fillna("?").astype("category")
    return [(rows.loc[name], labels.loc[name]) for name in names]


def boost(library: str, is_regression: bool) -> None:
    """Prints the test's accuracy and AUROC, or its R2 twice."""
    train, _validation, (rows, labels) = read_splits(is_regression)
    kind = "Regressor" if is_regression else "Classifier"
    if library == "LightGBM":
        import lightgbm

        model = getattr(lightgbm, f"LGBM{kind}")(verbose=-1)
    else:
        import catboost

        words = list(rows.select_dtypes("category"))
        model = getattr(catboost, f"CatBoost{kind}")(verbose=0, cat_features=words)
    predictions = np.ravel(model.fit(*train).predict(rows))
    if is_regression:
        print("RESULT", *[metrics.r2_score(labels, predictions)] * 2)
        return
    chances = model.predict_proba(rows)
    chances = chances[:, 1] if chances.shape[1] == 2 else chances
    auroc = metrics.roc_auc_score(labels, chances, multi_class="ovr")
    print("RESULT", np.mean(predictions == labels), auroc)


def table(name: str, data: Path, folder: Path) -> None:
    usual = ["+experiment=tabular", "run_dir=run", "export_splits=csv"]
    done = script(folder, "train", *usual, *settings(name, data, folder))
    scores = json.loads((folder / "run/metrics.json").read_bytes())
    is_regression = "test/r2" in scores
    own = [
        scores[f"test/{key}"] for key in (["r2"] * 2 if is_regression else ["accuracy", "auroc"])
    ]
    sides = {"Kindling": (own, done.seconds)}
    for library in ("LightGBM", "CatBoost"):
        done = python(folder, Path(__file__).absolute(), "--boost", library, is_regression)
        sides[library] = printed(done.output), done.seconds
    cells = []
    for found, seconds in sides.values():
        cells.append(", ".join(f"{n:.3f}" for n in found[is_regression:]) + f" in {seconds:.0f} s")
    row(name, f"{scores['test/rows']:,.0f}", *cells)


def forecast(data: Path, folder: Path) -> None:
    """LightGBM gets lags, the calendar and the known inputs, with a row for each step ahead."""
    import lightgbm

    path = data / "bike_sharing/hour.csv"
    own = ["data.columns.time=[dteday,hr]", "preprocessor.known_future=[holiday,workingday]"]
    script(
        folder, "train", "+experiment=forecasting", "run_dir=run", f"data.path={path}", *own, *BIKES
    )
    scores = json.loads((folder / "run/metrics.json").read_bytes())
    rows = pd.read_csv(path).assign(split=pd.read_csv(folder / "run/splits.csv")["split"])
    rows.index = pd.to_datetime(rows["dteday"]) + pd.to_timedelta(rows["hr"], "h")
    rows = rows.asfreq("h")
    splits, counts, tables = rows["split"].ffill(), rows["cnt"], []
    for ahead in range(1, 25):
        columns: dict[str, Any] = {
            "ahead": ahead,
            "hour": rows.index.hour,
            "day": rows.index.day_of_week,
        }
        columns |= {name: rows[name] for name in ("holiday", "workingday", "cnt")}
        columns |= {f"lag {n}": counts.shift(n) for n in (24, 48, 72, 168, 336)}
        columns |= {f"last {n}": counts.shift(ahead + n) for n in range(3)}
        columns |= {f"mean {n}": counts.rolling(n, 1).mean().shift(ahead) for n in (24, 168)}
        columns |= {name: rows[name].shift(ahead) for name in ("temp", "hum", "weathersit")}
        is_window = (splits.shift(ahead - 1) == splits.shift(ahead - 24)) & counts.notna()
        tables.append(pd.DataFrame(columns).assign(split=splits)[is_window])
    by_split = {name: own.drop(columns="split") for name, own in pd.concat(tables).groupby("split")}
    train, test = by_split["train"], by_split["test"]
    labels, truth = train.pop("cnt"), test.pop("cnt")
    model = lightgbm.LGBMRegressor(verbose=-1).fit(train, labels)
    header("bike_sharing, 24 hours ahead", "Kindling", "LightGBM on lags", "One week ago")
    errors = (scores["test/mae_in_units"], np.abs(model.predict(test) - truth).mean())
    row("MAE", *(f"{n:.1f}" for n in (*errors, scores["test/seasonal_mae_in_units"])))


def main(data: str, *names: str) -> None:
    header("Set", "Test rows", "Kindling", "LightGBM", "CatBoost")
    for name in names or ("adult", "bike_sharing", *BUNDLED, "forecast"):
        with tempfile.TemporaryDirectory() as folder:
            if name == "forecast":
                forecast(Path(data).absolute(), Path(folder))
            else:
                table(name, Path(data).absolute(), Path(folder))


if __name__ == "__main__":
    boost(sys.argv[2], sys.argv[3] == "True") if sys.argv[1] == "--boost" else main(*sys.argv[1:])
