"""Stands in for a bucket's service: gs:// addresses lead to a folder that BUCKETS names.

A file named `down` in that folder makes every request fail, and one named `slow` holds up the
uploads of last.ckpt. tests/test_storage.py has the tests against a real server.
"""

import os
import shutil
import time
import uuid
from pathlib import Path

import fsspec

from kindling_project.engine.remote import lease, uploads


class FolderService(fsspec.AbstractFileSystem):
    protocol = "gs"
    cachable = False

    def __init__(self, **options):
        super().__init__(**options)
        self.root = Path(os.environ["BUCKETS"])
        uploads.PATIENCE_SECONDS = float(os.environ.get("PATIENCE", 60))
        lease.RENEWAL_SECONDS, lease.EXPIRY_SECONDS = 0.2, 3

    def _local(self, path):
        if (self.root / "down").exists():
            raise RuntimeError("The service is down.")
        return self.root / self._strip_protocol(path)

    def ls(self, path, detail=True, **_):
        local = self._local(path)
        entries = []
        for child in [local] if local.is_file() else local.iterdir():
            status = child.stat()
            kind = "file" if child.is_file() else "directory"
            name = str(child.relative_to(self.root))
            entries.append({"name": name, "type": kind, "size": status.st_size})
            entries[-1]["ETag"] = f'"{status.st_mtime_ns}-{status.st_ino}"'
        return entries if detail else [entry["name"] for entry in entries]

    def cat_file(self, path, **_):
        return self._local(path).read_bytes()

    def pipe_file(self, path, value, mode="overwrite", **_):
        target, partial = self._local(path), self.root / uuid.uuid4().hex
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(value)
        (os.link if mode == "create" else os.replace)(partial, target)

    def put_file(self, source, path, **_):
        while path.endswith("last.ckpt") and (self.root / "slow").exists():
            (self.root / "uploading").touch()
            time.sleep(0.05)
        self.pipe_file(path, Path(source).read_bytes())

    def get_file(self, path, target, **_):
        with (self.root / "downloads").open("a") as log:
            log.write(f"{path}\n")
        shutil.copyfile(self._local(path), target)

    def rm_file(self, path):
        self._local(path).unlink()


fsspec.register_implementation("gs", FolderService, clobber=True)
