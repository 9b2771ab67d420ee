"""Object storage and the shared cache on real servers: SeaweedFS and Redis."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from probes import OVERRIDES, batches
from servers import S3, Redis
from test_buckets import assert_unbroken, machine, two_nodes, unbroken, wait_until  # noqa: F401
from test_shared_cache import Builder, check_one_of_three_builds

from kindling_project.engine import UserError
from kindling_project.engine.cache import Cache
from kindling_project.engine.remote.bucket import Bucket
from tests.harness import ROOT, read_json, start

pytestmark = pytest.mark.storage


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    server = S3(tmp_path_factory.mktemp("s3"))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in server.variables.items():
            patch.setenv(name, value)
        yield server
    server.stop()


@pytest.fixture
def job(lab, s3):
    def job(name, *settings, **variables):
        variables = s3.variables | {"LOG": str(lab / "seen")} | variables
        run = f"s3://bucket/{lab.name}"
        return start(machine(lab, name), "custom", run, *OVERRIDES, *settings, **variables)

    return job


def fetched(lab):
    bucket = Bucket(f"s3://bucket/{lab.name}")
    bucket.download(bucket.listing(), lab / "fetched")
    return lab / "fetched"


def steps_seen(lab):
    return (lab / "seen.jsonl").read_text().count("\n") if (lab / "seen.jsonl").exists() else 0


def test_training_goes_on_while_the_server_is_down(lab, s3, job, unbroken):  # noqa: F811
    first = job("a", "checkpoint.every_n_steps=2", SLOW="0.3", AT="15:0:SIGTERM")
    wait_until(lambda: steps_seen(lab) > 2)
    s3.stop()
    with pytest.raises(UserError, match="Check the address"):
        Bucket("s3://bucket").listing()  # A failure must never look like an empty folder.
    wait_until(lambda: steps_seen(lab) == 16 and "An upload failed" in first.output)
    os.kill(first.process.pid, signal.SIGTERM)
    assert first.process.is_alive()
    s3.start()
    assert first.wait() == 143, first.output
    assert "Continuing from step 16 " in job("b").succeeds()
    assert batches(lab) == batches(unbroken.parent)
    assert_unbroken(fetched(lab), unbroken)


def test_a_kill_between_the_parts_of_an_upload_leaves_the_last_whole_checkpoint(lab, s3, job):
    import s3fs

    large = ("model.width=4000", "trainer.max_epochs=1")  # Its last.ckpt has several parts.
    assert job("a", *large, AT="2:0:SIGTERM").wait() == 143
    second = job("a", *large, "checkpoint.every_n_steps=5", AT="6:0:wait")
    wait_until(lambda: steps_seen(lab) > 3)
    wait_until(lambda: s3fs.S3FileSystem().list_multipart_uploads("bucket"))
    second.kill()
    second.wait()
    assert "Continuing from step 3 " in job("b", *large).succeeds()
    start(lab, "custom", "local", *OVERRIDES, *large, LOG="local").succeeds()
    assert_unbroken(fetched(lab), lab / "local")


def test_a_second_job_and_wrong_settings_are_refused(lab, job):
    first = job("a", AT="1:0:wait")
    wait_until((lab / "a/waiting").exists)
    assert "Another job is running" in job("b").is_refused()
    first.kill()
    message = job("b", AWS_SECRET_ACCESS_KEY="wrong-and-secret").is_refused()
    assert "Check the address, the credentials" in message and "wrong-and-secret" not in message


def test_a_listing_has_all_its_pages(s3):
    bucket, names = Bucket("s3://bucket/many"), [f"{n % 3}/{n}.txt" for n in range(2100)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: bucket.write(name, b"x"), names))
    assert list(bucket.listing()) == sorted(names)
    assert len(bucket.listing("1/*.txt")) == 700


def test_two_nodes_train_from_a_bucket_and_one_of_them_prepares(lab, s3):
    Bucket("s3://bucket/data").upload(ROOT / "samples/subscribers.csv", "rows.csv")
    settings = ("data.path=s3://bucket/data", "data.shared_cache=s3://bucket/cache")
    settings += ("trainer.max_epochs=1",)
    run = f"s3://bucket/{lab.name}"
    nodes = [
        start(machine(lab, f"node{n}"), "tabular", run, *settings, **own, **s3.variables)
        for n, own in enumerate(two_nodes())
    ]
    for node in nodes:
        node.succeeds()
    leases = [name for name in Bucket("s3://bucket/cache").listing() if ".lease" in name]
    assert sum(name.startswith("rows-") for name in leases) == 1  # Both nodes had the same key.
    assert read_json(fetched(lab) / "run.json")["status"] == "finished"


def test_a_bucket_as_the_shared_cache(tmp_path, s3):
    check_one_of_three_builds(tmp_path, "s3://bucket/entries")


def test_redis_as_the_shared_cache_when_it_works_forgets_is_full_and_stops(tmp_path, capsys):
    server, build = Redis(tmp_path / "redis"), Builder()
    try:
        check_one_of_three_builds(tmp_path, server.address)
        server.client.flushall()
        for node in "ab":
            Cache(tmp_path / node, server.address).entry("rows", "key", build)
        assert build.calls == 1 and not capsys.readouterr().err
        server.client.config_set("maxmemory", 1)
        Cache(tmp_path / "c", f"{server.address}/0").entry("rows", "other", build)
    finally:
        server.stop()
    Cache(tmp_path / "d", server.address).entry("rows", "key", build)
    assert build.calls == 3 and capsys.readouterr().err.count("shared_cache failed") == 2
