"""No command destroys a file that it did not write."""

import pytest

from kindling_project.files import replacing
from tests.harness import Command


def test_two_jobs_with_one_output_each_write_a_whole_file(tmp_path):
    with replacing(tmp_path / "out.csv") as slow:
        slow.write(b"slow ")
        with replacing(tmp_path / "out.csv") as quick:
            quick.write(b"quick and much longer")
        assert (tmp_path / "out.csv").read_bytes() == b"quick and much longer"
        slow.write(b"job")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"slow job"]


@pytest.mark.parametrize(
    "command",
    [
        "train +experiment=custom run_dir=s3://bucket/run",
        "train +experiment=custom run_dir=gs://bucket/sweep seed=0,1 --multirun",
        "prepare +experiment=custom data.cache_dir=az://bucket/cache",
        "predict run_dir=run input=new.csv output=s3://bucket/out.csv",
        "export run_dir=run output=https://example.org/model",
    ],
)
def test_an_address_never_becomes_a_local_folder(tmp_path, command):
    assert "this is an address" in Command(tmp_path, *command.split()).is_refused()
    assert not list(tmp_path.glob("[!.]*"))
