"""Who gets into a workspace's servers. test_schedules.py tries the same on the real two."""

import socket
import threading
from pathlib import Path

import pytest
import uvicorn
from starlette.responses import PlainTextResponse

from jepaflow.configs.support.loopback import LOOPBACK, is_own_connection
from jepaflow.configs.support.workspace import Workspace
from jepaflow.flows.runtime.servers.access import OwnerOnly, share


@pytest.fixture
def served(tmp_path):
    workspace = Workspace(tmp_path / "workspace")
    workspace.lock("up")
    app = OwnerOnly(PlainTextResponse("weights"), workspace.secret)
    server = uvicorn.Server(uvicorn.Config(app, proxy_headers=False, lifespan="off", log_config=None))
    with socket.create_server((LOOPBACK, 0)) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        yield workspace, f"http://{LOOPBACK}:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()


def test_a_new_workspace_and_its_secret_are_private(served):
    workspace, _ = served
    assert share(workspace) == share(workspace)
    assert [path.stat().st_mode & 0o777 for path in (workspace.path, workspace.secret)] == [0o700, 0o600]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ([], 200),
        (["Host: localhost:8080", "Origin: http://localhost:8080"], 200),  # ssh -L
        (["Origin: http://elsewhere.example"], 403),
        (["Origin: http://127.0.0.1:1"], 403),
        (["Origin: null"], 403),
        (["Host: rebound.example"], 403),
    ],
)
def test_the_owner_gets_in_but_not_on_behalf_of_another_site(served, http_status, headers, status):
    assert http_status(served[1], *(f"-H{header}" for header in headers)) == status


def test_another_user_needs_the_secret_for_as_long_as_it_is_shared(served, http_status):
    workspace, url = served

    def stranger(*options):
        return http_status(url, *options, user="nobody")

    assert stranger() == stranger("-uany:") == stranger("-HAuthorization: Basic ü") == 401
    secret = share(workspace)
    assert stranger(f"-uany:{secret}") == stranger(f"-HAuthorization: Bearer {secret}") == 200
    assert stranger() == stranger(f"-uany:{secret[:-1]}") == 401
    workspace.secret.unlink()
    assert stranger(f"-uany:{secret}") == 401


@pytest.mark.parametrize(("family", "host"), [(socket.AF_INET, LOOPBACK), (socket.AF_INET6, f"::ffff:{LOOPBACK}")])
def test_a_connection_is_its_users_only_while_it_is_open(family, host):
    if family == socket.AF_INET6 and not Path("/proc/net/tcp6").exists():
        pytest.skip("there is no IPv6")
    with socket.create_server((LOOPBACK, 0)) as listener, socket.socket(family) as client:
        client.connect((host, listener.getsockname()[1]))
        accepted, address = listener.accept()
        with accepted:
            assert is_own_connection(address, listener.getsockname())
            client.close()
            assert not is_own_connection(address, listener.getsockname())
