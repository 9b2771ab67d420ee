"""serve.py, on loopback."""

import base64
import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import requests
from test_buckets import wait_until
from test_delivery import CASES, assert_alike

from tests.harness import ROOT, Command, read_csv, tiny_overrides, train


@contextmanager
def serving(folder, task, *settings):
    train(folder, task, "run", *tiny_overrides(task, folder), "trainer.max_steps=3")
    server = Command(folder, "serve", "run_dir=run", "port=0", *settings)
    try:
        wait_until(lambda: "Serving at" in server.output or not server.process.is_alive())
        address = re.search(r"http://127\.0\.0\.1:\d+", server.output)
        assert address, server.output

        def post(path="/predict", method="POST", **options):
            with requests.Session() as session:
                session.trust_env = False
                return session.request(method, address[0] + path, timeout=60, **options)

        yield post
    finally:
        server.kill()


def predicted(folder, rows):
    (folder / "new.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Command(folder, "predict", "run_dir=run", "input=new.jsonl", "output=out.jsonl").succeeds()
    return list(map(json.loads, (folder / "out.jsonl").read_text().splitlines()))


def encoded(row):
    files = {k: open(v, "rb").read() for k, v in row.items() if k in ("image", "audio")}  # noqa: SIM115
    return row | {name: base64.b64encode(content).decode() for name, content in files.items()}


@pytest.mark.parametrize("task", [*CASES, "custom"])
def test_the_answers_are_those_of_predict(tmp_path, task):
    rows = CASES[task][0] if task in CASES else read_csv(ROOT / "samples/spirals.csv")[:5]
    with serving(tmp_path, task) as post:
        found = post(json={"rows": list(map(encoded, rows))}).json()["predictions"]
    if task == "custom":
        Command(
            tmp_path,
            "predict",
            "run_dir=run",
            f"input={ROOT}/samples/spirals.csv",
            "output=out.jsonl",
        ).succeeds()
        expected = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))[:5]
    else:
        expected = predicted(tmp_path, rows)
    for row in expected if task == "segmentation" else ():
        row["prediction"] = base64.b64encode((tmp_path / row["prediction"]).read_bytes()).decode()
    assert found[0].keys() == expected[0].keys() and not found[0]["error"]
    assert_alike([{k: v for k, v in row.items() if k != "row"} for row in found], expected)


def test_concurrent_requests_and_bad_rows_do_not_affect_each_other(tmp_path):
    good = [{"text": f"my card {'fee ' * number}"} for number in range(24)]
    bad = [{"txet": "a"}, {"text": None}, {"text": " "}]
    with serving(tmp_path, "text_classification", "max_rows=5", "max_megabytes=0.01") as post:
        bodies = [{"rows": [row, *bad[: n % 5]]} for n, row in enumerate(good)]
        bodies += [{"rows": [{"text": ["a", {"b": 1}]}]}]
        with ThreadPoolExecutor(12) as pool:
            answers = list(pool.map(lambda body: post(json=body).json()["predictions"], bodies))
        assert post(json={"rows": good}).status_code == 413
        assert post(json={"rows": [{"text": "a" * 20_000}]}).status_code == 413
        assert post(data=iter([b" " * 8000] * 3)).status_code == 413
        assert post(data="[1").status_code == post(json={"rows": [1]}).status_code == 422
        assert post("/health", "GET").json() == {"status": "ok"}
        assert '"required":["text"]' in post("/openapi.json", "GET").text
    expected = [row | {"row": "0"} for row in predicted(tmp_path, good)]
    assert_alike([rows[0] for rows in answers[:-1]], expected)
    assert all("missing text" in row["error"] for rows in answers for row in rows[1:])


def test_an_image_is_uploaded_and_never_opened_by_its_path(tmp_path):
    path = ROOT / "samples/shapes/circle/00.png"
    named = [str(path), "file://" + str(path), {"path": str(path), "bytes": None}, "AAAA"]
    with serving(tmp_path, "image_classification") as post:
        [uploaded] = post(files={"image": path.read_bytes()}).json()["predictions"]
        rows = [encoded({"image": str(path)}), *({"Image": cell} for cell in named)]
        first, *others = post(json={"rows": rows}).json()["predictions"]
    assert_alike(uploaded, first)
    assert not first["error"] and all(row["error"] and not row["prediction"] for row in others)
