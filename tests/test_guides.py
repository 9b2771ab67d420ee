"""The guides' own files and commands, in generated projects. The cluster's is in test_slurm.py."""

import json
import re

import numpy as np
import openpyxl
import pytest
from generating import follow_guide, generate

from tests import tiny
from tests.harness import QUIET, Command, read_csv, read_json, read_scores, write_csv


def test_tickets(tmp_path):
    project, book = generate(tmp_path, "tasks=text_classification"), openpyxl.Workbook()
    tiny.encoder(project / "sentence-transformers/all-MiniLM-L6-v2")
    words = {"Billing": "bill fee", "Login": "code login", "Delivery": "parcel late"}
    teams = np.random.default_rng(0).choice(list(words), 200, p=[0.7, 0.2, 0.1]).tolist()
    for line in (["Help desk export"], [], ["Ticket", "CUSTOMER", "Message ", "Team"]):
        book.active.append(line)
    for n, team in enumerate(teams):
        spelt = None if n == 7 else f"{team.lower()} " if n % 9 == 0 else team
        book.active.append([f"T{n}", f"c{n % 60}", f"{words[team]} {n}", spelt])
        if n % 50 == 0:
            book.active.append([])
    book.save(project / "tickets.xlsx")
    write_csv(project / "new.csv", [("Ticket", "Message"), *enumerate(words.values())])
    assert not re.search(r"\w+Warning|WARNING", follow_guide(project, "tickets"))
    splits = read_csv(project / "outputs/check/splits.csv")
    assert [row["row"] for row in splits if row["reason"]] == ["T7"]
    assert len({(row["group"], row["split"]) for row in splits if not row["reason"]}) == 60
    assert [row["runs"] for row in read_csv(project / "outputs/sweep/comparison.csv")] == ["2", "2"]
    assert [row["prediction"] for row in read_csv(project / "routed.csv")] == list(words)
    assert read_json(project / "ticket_model/config.json")["label2id"].keys() == words.keys()


def test_own_model(tmp_path):
    project = generate(tmp_path, "tasks=custom")
    noise = np.random.default_rng(0).normal(0, 3, (300, 2))
    rows = [
        (f"p{n // 6}", 60 + 30 * (n % 3) + a, 120 + b, n % 3, 2 + n % 3)
        for n, (a, b) in enumerate(noise)
    ]
    write_csv(project / "visits.csv", [("patient", "pulse", "pressure", "stage", "days"), *rows])
    assert "50 groups are held out once" in follow_guide(project, "own_model")
    [summary] = read_csv(project / "outputs/folds/comparison.csv")
    assert summary["runs"] == "5"
    assert float(summary["test/both_right"]) > 0.9
    assert {row["group"] for row in read_csv(project / "outputs/folds/held_out.csv")} == {
        row[0] for row in rows
    }


def test_own_files(tmp_path):
    project, generator = generate(tmp_path, "tasks=custom"), np.random.default_rng(0)
    bases = {"coding": list("ACGGCCT"), "other": list("AATTCGA")}
    genes = {f"g{n}": list(bases)[n % 2] for n in range(200)}
    lines = {name: "".join(generator.choice(bases[kind], 300)) for name, kind in genes.items()}
    (project / "genes.fasta").write_text("".join(f">{g} {genes[g]}\n{lines[g]}\n" for g in genes))
    (project / "new.fasta").write_text("".join(f">{g}\n{lines[g]}\n" for g in genes))
    follow_guide(project, "own_files")
    assert {row["row"]: row["prediction"] for row in read_csv(project / "kinds.csv")} == genes


def test_hugging_face(tmp_path):
    project = generate(tmp_path, "tasks=text_classification")
    tiny.encoder(project / "distilbert/distilbert-base-uncased", initializer_range=0.15)
    words = {"good": "thanks", "bad": "late"}
    rows = [(f"{n} {word} {word}", label) for n in range(100) for label, word in words.items()]
    write_csv(project / "reviews.csv", [("text", "label"), *rows])
    output = follow_guide(project, "hugging_face")
    assert "160 train, 20 validation, 20 test" in output
    predictions = [row["prediction"] for row in read_csv(project / "predictions.csv")]
    assert predictions == [label for _, label in rows]


def test_porting(tmp_path):
    project, labels = generate(tmp_path, "tasks=custom"), np.arange(300) % 3
    points = np.random.default_rng(0).normal(0, 0.3, (300, 2)) + np.eye(3, 2)[labels] * 2
    np.savetxt(project / "points.csv", np.column_stack([points, labels]), delimiter=",")
    assert not re.search(r"\w+Warning|WARNING", follow_guide(project, "porting"))
    scores = read_json(project / "outputs/points/metrics.json")
    assert scores["test/acc"] > 0.9
    assert read_scores(project / "outputs/points/evaluation.json") == scores
    assert len(read_csv(project / "predictions.csv")) == 30
    Command(project, project / "train", "+experiment=points", "run_dir=one", *QUIET).succeeds()
    assert read_json(project / "one/metrics.json") == pytest.approx(scores, abs=1e-5)


def test_assistant(tmp_path):
    project = generate(tmp_path, "tasks=causal_lm,preference")
    model = tiny.decoder(project / "Qwen/Qwen2.5-0.5B-Instruct")
    calls = "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %} [SEP]"
    template = "{{ tools | tojson if tools }}" + tiny.TEMPLATE.replace("[SEP]", calls)
    (model / "chat_template.jinja").write_text(template)
    page = (project / "docs/guides/assistant.md").read_text("utf-8")
    chat, pair = (
        json.dumps(json.loads(b)) for b in re.findall("```json\n(.*?)```", page, re.DOTALL)
    )
    for name, line in (("chats", chat), ("pairs", pair)):
        lines = [line.replace("41", str(number)) + "\n" for number in range(20)]
        (project / f"{name}.jsonl").write_text("".join(lines))
    write_csv(project / "questions.csv", [("prompt",), ("Where is order 7?",)])
    follow_guide(project, "assistant")
    learnt = read_json(project / "outputs/tuned/data_report.json")["examples"][0]["learnt"]
    assert "track" in learnt[0].replace(" ", "")
    assert read_json(project / "outputs/preferred/metrics.json")["test/accuracy"] == 1
    assert (project / "adapter/adapter_config.json").exists()
    assert (project / "assistant/model.safetensors").exists()
