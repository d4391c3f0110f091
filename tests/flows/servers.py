"""Real servers for tests, S3 (SeaweedFS) and PostgreSQL, that can be stopped and started again with their data."""

import contextlib
import json
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

LOOPBACK = "127.0.0.1"
SEAWEEDFS = Path(__file__).resolve().parents[2] / "build" / "seaweedfs" / "bin"
# Ends the server's process group when our end of its stdin closes, which happens even if the tests are killed.
STOP_WITH_PARENT = 'exec 3<&0; (read -r _ <&3; kill -{signal} 0) & exec "$@"'


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def program(name, *folders):
    path = os.pathsep.join([os.environ.get("PATH", ""), *map(str, folders)])
    return shutil.which(name, path=path) or pytest.skip(f"{name} is not installed")


class Server:
    """Entering starts it, and leaving removes its data. `stop` is a crash, not a shutdown."""

    stop_signal = signal.SIGKILL

    def __init__(self):
        self.folder, self.process, self.options = Path(tempfile.mkdtemp(prefix="jepaflow-server-")), None, {}

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        log = self.folder / "log"
        with log.open("a") as output:
            self.process = subprocess.Popen(
                ["sh", "-c", STOP_WITH_PARENT.format(signal=self.stop_signal.name[3:]), "sh", *self.command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                cwd=self.folder,
                env={"HOME": str(self.folder), "PATH": os.environ["PATH"]},
                start_new_session=True,
                **self.options,
            )
        deadline = time.monotonic() + 180
        while not self.is_ready():
            assert self.process.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
            time.sleep(0.2)

    def stop(self):
        if self.process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, self.stop_signal)
            self.process.wait()
            self.process.stdin.close()
            self.process = None

    @contextlib.contextmanager
    def down(self):
        self.stop()
        try:
            yield
        finally:
            self.start()


class S3Server(Server):
    """One bucket, at `url`. `environment()` lets a process in.

    Only the S3 port listens on `host`; the others stay on loopback. `inside` is a command prefix that enters a network
    namespace, and `host` may then be one of its addresses. `users` maps further names to SeaweedFS actions, such as
    "Read:jepaflow/study/shelves/*", and `environment(name)` has their keys.
    """

    bucket = "jepaflow"
    url = f"s3://{bucket}"

    def __init__(self, *, inside=(), host=LOOPBACK, users=None):
        assert inside or host == LOOPBACK, "outside a namespace, a test's server stays on loopback"
        weed, self.curl = program("weed", SEAWEEDFS), program("curl")
        super().__init__()
        self.inside = list(inside)
        actions = {"admin": ["Admin", "Read", "Write", "List"]} | (users or {})
        self.keys = {name: (f"AKIA{secrets.token_hex(8).upper()}", secrets.token_hex(20)) for name in actions}
        identities = [
            {"name": name, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": actions[name]}
            for name, (key, secret) in self.keys.items()
        ]
        (self.folder / "users.json").write_text(json.dumps({"identities": identities}))
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        self.ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.endpoint = f"http://{host}:{self.ports['s3.port']}"
        settings = self.ports | {
            "dir": self.folder,
            "ip": LOOPBACK,
            "ip.bind": LOOPBACK,
            "master.telemetry": "false",
            "master.electionTimeout": "400ms",
            "master.heartbeatInterval": "100ms",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 32,
            "volume.minFreeSpace": 0,
            "filer.localSocket": self.folder / "filer.sock",
            "s3": "true",
            "s3.ip.bind": host,
            "s3.config": self.folder / "users.json",
            "s3.localSocket": self.folder / "s3.sock",
            "s3.port.iceberg": 0,
        }
        self.command = [*self.inside, weed, "server", *(f"-{name}={value}" for name, value in settings.items())]

    def stop(self):
        super().stop()
        # With its election's state left in place, a lone master takes 20 s to lead again. No data is in there.
        shutil.rmtree(self.folder / f"m{self.ports['master.port']}", ignore_errors=True)
        for part in ("master", "volume", "filer", "s3"):  # no flag moves these
            Path(f"/tmp/seaweedfs-{part}-grpc-{self.ports[f'{part}.port.grpc']}.sock").unlink(missing_ok=True)

    def environment(self, user="admin"):
        key, secret = self.keys[user]
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": key,
            "AWS_SECRET_ACCESS_KEY": secret,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }

    def is_ready(self):
        """Once it takes an upload, which needs all of its parts."""

        def request(method, path, *more):
            signed = ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", ":".join(self.keys["admin"])]
            quiet = ["--silent", "--fail", "--noproxy", "*", "--max-time", "20", "--output", os.devnull]
            unhashed = ["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
            line = [self.curl, *signed, *quiet, *unhashed, "--request", method, *more, f"{self.endpoint}/{path}"]
            return subprocess.run([*self.inside, *line]).returncode == 0

        request("PUT", self.bucket)
        return request("PUT", f"{self.bucket}/ready", "--data", "yes") and request("DELETE", f"{self.bucket}/ready")


class PostgresServer(Server):
    """One empty database, at `url`, which holds the `password`."""

    stop_signal = signal.SIGQUIT  # its own crash, which takes its children and its shared memory along

    def __init__(self):
        versions = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        self.programs = Path(program("initdb", *versions)).resolve().parent
        pytest.importorskip("psycopg2")
        super().__init__()
        (self.port,), self.password = free_ports(1), secrets.token_hex(12)
        self.url = f"postgresql://jepaflow:{self.password}@{LOOPBACK}:{self.port}/postgres"
        (self.folder / "password").write_text(self.password)
        if os.getuid() == 0:  # which PostgreSQL refuses
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            os.chown(self.folder / "password", nobody.pw_uid, nobody.pw_gid)
            self.options = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        access = ["--username=jepaflow", "--pwfile=password", "--auth=scram-sha-256"]
        create = [self.programs / "initdb", "data", *access, "--encoding=UTF8", "--locale=C", "--no-sync"]
        subprocess.run(create, cwd=self.folder, stdout=subprocess.DEVNULL, check=True, **self.options)
        listen = ["-h", LOOPBACK, "-p", str(self.port), "-k", ""]
        self.command = [str(self.programs / "postgres"), "-D", "data", *listen, "-F"]

    def environment(self):
        return {"MLFLOW_TRACKING_URI": self.url}

    def is_ready(self):
        ready = [self.programs / "pg_isready", "--quiet", "--host", LOOPBACK, "--port", str(self.port)]
        return subprocess.run(ready).returncode == 0
