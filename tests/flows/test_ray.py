"""The Ray executor. It only ever runs inside namespaces that these tests make, with no route out."""

import contextlib
import importlib.util
import json
import secrets
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from sklearn.datasets import load_digits

from jepaflow.configs.loading import load_config
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.workspace import RunFolder
from jepaflow.flows.runtime.executors.ray_cluster import check_address
from jepaflow.flows.runtime.executors.registry import executor_for
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.experiments.trial import rounds_of
from jepaflow.tasks.federation.attempts import ask_site, site_request
from jepaflow.tasks.federation.planning import plan_run

from .namespaces import network

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")

JEPAFLOW = (sys.executable, "-P", "-m", "jepaflow")
TINY = {
    "extends": "digits",
    "data": {"image_size": 8},
    "model": {"width": 32, "depth": 2, "projector": [32, 8]},
    "train": {"steps": 60, "batch_size": 32, "threads": 1, "device": "cpu", "precision": "float32"},
    "federation": {"rounds": 3},
}
# With statistics off, a head still reports that they are off, unless it has nowhere to.
ENVIRONMENT = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_USAGE_STATS_REPORT_URL": ""}
# The `ray` command. Even with --node-ip-address, it and its agents would each look up the route to a public address.
RAY = """
import os, ray.scripts.scripts as ray
ray.services.get_node_ip_address = lambda *_: {address!r}
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
ray.main()
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Two nodes that share the tests' folders. Ray counts a GPU on `north`, which need not have one."""
    # Ray's sockets need a short path.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short,
        network(tmp_path_factory.mktemp("hosts")) as add_host,
    ):
        head, north = add_host("head"), add_host("north")
        address = f"{head.address}:6379"
        roles = {
            head: ["--head", "--include-dashboard=false", "--no-monitor", "--num-gpus=0"],
            north: [f"--address={address}", "--labels=site=north-wing", "--num-gpus=1"],
        }
        for host, role in roles.items():
            (host.home / "ray_bootstrap_config.yaml").write_text("{}")
            line = ["start", f"--node-ip-address={host.address}", "--num-cpus=1", "--object-store-memory=80000000"]
            role.append(f"--temp-dir={short}/{host.name}")
            ray = (sys.executable, "-P", "-c", RAY.format(address=host.address))
            assert host.run(*ray, *line, *role, env=ENVIRONMENT, stdout=subprocess.DEVNULL).returncode == 0
            assert host.tries_to_leave() == 0
        yield head, north, address


def saved(folder, config, **overrides):
    path = folder / f"{secrets.token_hex(4)}.yaml"
    path.write_text(load_config(config, overrides).model_dump_json())
    return path


def first_requests(folder):
    """For a sound site, and for one that hangs in mid-round."""
    config = load_config(TINY, {"federation.sites": 2, "inject": [{"fault": "hang", "site": 1}]})
    run = RunFolder(folder / "run")
    start = next(rounds_of(run, plan_run(config, prepare_data(config, folder / "cache"))))
    return [site_request(run, [start], site).model_dump() for site in range(2)]


def coordinating(host, config, usual_request, env):
    script = Path(__file__).with_name("ray_coordinator.py")
    process = host.start(sys.executable, "-P", script, config, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def ask(site, request=usual_request, deadline=None):
        print(json.dumps({"site": site, "request": request, "deadline": deadline}), file=process.stdin, flush=True)
        return json.loads(next(line for line in process.stdout if line.startswith("="))[1:])

    return process, ask


@pytest.mark.slow
@pytest.mark.long
def test_two_nodes_with_their_own_data_give_the_weights_of_local_workers(cluster, tmp_path):
    head, north, address = cluster
    digits, sites = load_digits(), {"north": {"node": "north-wing"}, "south": {"node": head.address}}
    for half, (name, site) in enumerate(sites.items()):
        (tmp_path / name).mkdir()
        site["source"] = str(tmp_path / name / "digits.npz")
        np.savez(site["source"], images=(digits.images[half::2] * 15).astype(np.uint8), labels=digits.target[half::2])
    config = load_config(TINY, {"data.source": None, "federation.sites": sites})
    with executor_for(config) as workers:
        *_, last = rounds_of(
            RunFolder(tmp_path / "local"),
            plan_run(config, prepare_data(config, tmp_path / "cache")),
            lambda requests: [ask_site(workers, request, config.federation) for request in requests],
        )

    head.hide(tmp_path / "north")
    north.hide(tmp_path / "south")
    on_ray = saved(tmp_path, config, runner={"kind": "ray", "address": address})
    done = head.run(*JEPAFLOW, "run", on_ray, "--json", env=ENVIRONMENT | {"JEPAFLOW_WORKSPACE": tmp_path / "shared"})
    summary = json.loads(done.stdout)
    assert summary.get("status") in ("promoted", "rejected"), summary
    assert summary["weights_hash"] == last.weights_hash
    assert [site["rounds_accepted"] for site in summary["sites"]] == [3, 3]
    assert list((north.home / ".jepaflow" / "cache").iterdir())
    assert not (tmp_path / "shared" / "cache").exists()
    assert head.tries_to_leave() == north.tries_to_leave() == 0


@pytest.mark.slow
@pytest.mark.long
def test_a_missing_node_a_killed_task_and_a_lost_network_are_site_faults(cluster, tmp_path, eventually):
    head, north, address = cluster
    sound, hanging = first_requests(tmp_path)
    sites = {
        "north": {"node": "north"},
        "nowhere": {"node": "atlantis"},
        "greedy": {"node": "head", "gpus": 1},
        "gpu": {"gpus": 1},
        "gpus": {"gpus": 2},
    }
    sites = {name: site | {"source": "digits"} for name, site in sites.items()}
    on_ray = saved(tmp_path, TINY, runner={"kind": "ray", "address": address}, **{"federation.sites": sites})
    coordinator, ask = coordinating(head, on_ray, sound, ENVIRONMENT)

    def tasks(host, name):
        with contextlib.suppress(psutil.Error):
            return [each for each in host.processes() if " ".join(each.cmdline()).startswith(f"ray::train {name}")]

    assert "its node atlantis is not in the Ray cluster, which has head, north-wing" in ask("nowhere")["evidence"]
    assert "its node head has fewer" in ask("greedy")["evidence"]
    assert "Ray did not start it in 2 s" in ask("gpus", deadline=2)["evidence"]

    with ThreadPoolExecutor() as thread:  # run again, as Ray would by default, it would end as a hang
        asked = thread.submit(ask, "gpu", hanging, 120)
        eventually(lambda: tasks(north, "gpu"))[0].kill()
        assert asked.result()["reason"] == "crash"

    assert ask("north")["update"]
    assert "passed the deadline of 3 s" in ask("north", hanging, 3)["evidence"]
    assert ask("north")["update"]  # the node has one core, so the hung job was really stopped

    north.cut()
    lost = ask("north", deadline=3)
    assert (lost["reason"], "Ray did not start it in 3 s" in lost["evidence"]) == ("hang", True)
    coordinator.communicate(timeout=120)
    assert coordinator.returncode == 0


@pytest.mark.slow
@pytest.mark.long
def test_a_cluster_of_its_own_keeps_to_loopback_and_ends_with_a_killed_coordinator(tmp_path, eventually):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short, network(tmp_path) as add_host:
        alone = add_host("alone")
        config = saved(tmp_path, TINY, runner="ray")
        _, ask = coordinating(alone, config, first_requests(tmp_path)[0], {"TMPDIR": short})
        assert ask("site-0")["update"]
        listening = [line.split()[3] for line in alone.run("ss", "-Hltn").stdout.splitlines()]
        assert listening
        assert [address for address in listening if "127.0.0.1" not in address] == []
        assert alone.tries_to_leave() == 0
        assert [path.name for path in alone.home.iterdir()] == [".jepaflow"]

        running = [each for each in alone.processes() if each.name() != "bash"]
        next(each for each in running if each.cmdline()[-1] == str(config)).kill()
        eventually(lambda: not psutil.wait_procs(running, timeout=0)[1])


@pytest.mark.parametrize("address", ["head", "ray://head:10001", "head:port", ":6379", "head:6379/x", "[::1"])
def test_an_address_must_be_a_host_and_a_port(address):
    with pytest.raises(InputError, match="HOST:PORT"):
        check_address(address)
