"""No command destroys a file that it did not write."""

from kindling_project.files import replacing


def test_two_jobs_with_one_output_each_write_a_whole_file(tmp_path):
    with replacing(tmp_path / "out.csv") as slow:
        slow.write(b"slow ")
        with replacing(tmp_path / "out.csv") as quick:
            quick.write(b"quick and much longer")
        assert (tmp_path / "out.csv").read_bytes() == b"quick and much longer"
        slow.write(b"job")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"slow job"]
