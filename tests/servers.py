"""Real servers for `make test-storage`. They listen on loopback, or inside a test's namespaces."""

import os
import socket
import subprocess
import time
from contextlib import suppress

KEYS = {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": "only-for-testing"}


def free_ports(count):
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports


class Server:
    def __init__(self, folder, command, is_ready):
        self.folder, self.command, self.is_ready = folder, list(map(str, command)), is_ready
        folder.mkdir(exist_ok=True)
        self.start()

    def start(self):
        with (self.folder / "log").open("a") as log:
            options = {"stdout": log, "stderr": log, "env": os.environ | KEYS}
            self.process = subprocess.Popen(self.command, cwd=self.folder, **options)
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline and self.process.poll() is None:
            with suppress(Exception):
                if self.is_ready():
                    return
            time.sleep(0.3)
        self.stop()
        raise TimeoutError((self.folder / "log").read_text()[-3000:])

    def stop(self):
        self.process.kill()
        self.process.wait()


class S3(Server):
    """SeaweedFS, with one bucket that is named `bucket`."""

    def __init__(self, folder, host="127.0.0.1", inside=()):
        names = ["master", "volume", "filer", "s3"]
        names = [f"{name}.port{kind}" for name in names for kind in ("", ".grpc")]
        ports = dict(zip(names, free_ports(8), strict=True))
        endpoint = f"http://{host}:{ports['s3.port']}"
        self.variables = KEYS | {"AWS_ENDPOINT_URL": endpoint, "AWS_EC2_METADATA_DISABLED": "true"}
        self.variables |= {"NO_PROXY": host, "no_proxy": host}
        command = [*inside, "weed", "server", "-s3", "-dir=.", f"-ip={host}", f"-ip.bind={host}"]
        command += ["-volume.max=0", "-master.volumeSizeLimitMB=256", "-master.telemetry=false"]
        command += ["-s3.port.iceberg=0", *(f"-{name}={port}" for name, port in ports.items())]
        signing = ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", ":".join(KEYS.values())]
        put = [*inside, "curl", "-sf", "--noproxy", "*", "-m", "5", *signing, "-X", "PUT"]
        put += ["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]

        def is_ready():
            subprocess.run([*put, f"{endpoint}/bucket"])
            return not subprocess.run([*put, "-d", "yes", f"{endpoint}/bucket/ready"]).returncode

        super().__init__(folder, command, is_ready)


class Redis(Server):
    def __init__(self, folder):
        import redis

        [port] = free_ports(1)
        self.address = f"redis://127.0.0.1:{port}"
        self.client = redis.Redis.from_url(self.address)
        command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""]
        super().__init__(folder, command, self.client.ping)
