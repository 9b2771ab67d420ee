"""One node prepares and the others fetch. A shared cache that fails costs only time."""

import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kindling_project.engine.cache import Cache
from kindling_project.engine.remote import shared_cache
from tests.harness import prepare


class Builder:
    def __init__(self, seconds=0.0):
        self.seconds, self.calls = seconds, 0

    def __call__(self, folder):
        self.calls += 1
        time.sleep(self.seconds)
        (folder / "inner").mkdir()
        (folder / "inner/rows").write_bytes(bytes(range(256)) * 10 + b"end")
        (folder / "empty").touch()


def check_one_of_three_builds(folder, address):
    build = Builder(1)
    with ThreadPoolExecutor(3) as pool:
        caches = [Cache(folder / f"node{n}", address) for n in range(3)]
        entries = list(pool.map(lambda cache: cache.entry("rows", "key", build), caches))
    assert build.calls == 1
    assert len({(entry / "inner/rows").read_bytes() for entry in entries}) == 1


def test_of_three_nodes_one_builds(tmp_path):
    check_one_of_three_builds(tmp_path, str(tmp_path / "shared"))


@pytest.mark.parametrize("seed", range(8))
def test_a_damaged_entry_is_built_again(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(shared_cache, "PIECE_BYTES", 1000)
    build, shared, generator = Builder(), str(tmp_path / "shared"), random.Random(seed)
    first = Cache(tmp_path / "a", shared).entry("rows", "key", build)
    file = generator.choice(sorted(filter(lambda f: f.is_file(), tmp_path.glob("shared/*/*"))))
    content = bytearray(file.read_bytes())
    content[generator.randrange(len(content))] ^= 1
    file.write_bytes(content) if seed % 2 else file.unlink()
    for node in "bc":
        entry = Cache(tmp_path / node, shared).entry("rows", "key", build)
        assert (entry / "inner/rows").read_bytes() == (first / "inner/rows").read_bytes()
    assert build.calls == 2


def test_a_server_that_is_not_there_costs_one_warning(tmp_path, capsys):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"redis://:hunter2hunter2@127.0.0.1:{unused.getsockname()[1]}"
        build = Builder()
        for key in "ab":
            assert (Cache(tmp_path, address).entry("rows", key, build) / "empty").exists()
    printed = capsys.readouterr().err
    assert printed.count("data.shared_cache failed") == 1 and "hunter2" not in printed


def test_a_second_node_prepares_nothing(tmp_path, monkeypatch):
    shared = f"data.shared_cache={tmp_path / 'shared'}"
    first = prepare(tmp_path / "a", "tabular", shared)
    monkeypatch.setattr(shared_cache, "Lease", lambda store: None)  # Only a builder needs one.
    second = prepare(tmp_path / "b", "tabular", shared)
    assert second.folder.is_relative_to(tmp_path / "b")
    assert second.report == first.report and second.source.equals(first.source)
