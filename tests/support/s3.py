"""SeaweedFS as an S3-compatible server on loopback."""

import asyncio
import contextlib
import os
import shutil

import fsspec
import pytest

from stream_rl.runtime.processes import Child, free_port
from tests.support import missing
from tests.support.commands import wait_for


@contextlib.contextmanager
def s3_server(folder):
    """Yields a bucket's URL. Clients find the server through the environment, as a user's would."""
    weed = os.environ.get("STREAM_RL_TEST_WEED") or shutil.which("weed") or missing("seaweedfs is not installed")
    ports = set()
    while len(ports) < 8:
        ports.add(free_port())
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    options = dict(zip(names, ports, strict=True)) | {"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1"}
    options |= {"s3.port.iceberg": 0, "master.volumeSizeLimitMB": 64, "volume.max": 16, "master.telemetry": "false"}
    options["volume.minFreeSpace"] = "128MiB"  # by default it refuses writes once under 1% of the disk is free
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ACCESS_KEY_ID", "test")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "test-secret")
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{options['s3.port']}")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        command = [weed, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
        server = Child("seaweedfs", command, folder / "server.log")
        try:
            wait_for(lambda: server.exit_status is not None or any("S3 API Server" in x for x in server.last_output()))
            assert server.exit_status is None, server.last_output()[-5:]
            fsspec.filesystem("s3").mkdir("weights")
            yield "s3://weights"
        finally:
            asyncio.run(server.stop(grace=0))
