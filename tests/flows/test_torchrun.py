"""A whole run under torchrun, on two hosts of a private network: its store listens on every address."""

import json
import subprocess
import sys

import pytest

from jepaflow.configs.support.workspace import Workspace
from jepaflow.tasks.run.description import load_run
from jepaflow.tasks.run.journal import read_journal

from .namespaces import network

pytestmark = [pytest.mark.slow, pytest.mark.long]


def test_two_nodes_train_one_run_that_only_rank_0_logs_and_that_outlives_a_sites_crash(small, tmp_path):
    crash = {"fault": "crash", "site": 1, "from_round": 2, "to_round": 2, "strength": 1}
    config = small("torchrun", train={"steps": 240, "batch_size": 63}, federation={"rounds": 3}, inject=[crash])
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    workspace = Workspace(tmp_path / "workspace")
    with network(tmp_path) as add_host:
        hosts = [add_host("first"), add_host("second")]
        nodes = [
            host.start(
                *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={rank}"),
                *(f"--master-addr={hosts[0].address}", "-m", "jepaflow", "run", tmp_path / "config.yaml", "--json"),
                env={"JEPAFLOW_WORKSPACE": workspace.path, "GLOO_SOCKET_IFNAME": "eth0"},
                stdout=subprocess.PIPE,
            )
            for rank, host in enumerate(hosts)
        ]
        first, second = (node.communicate(timeout=600)[0] for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0]
    [folder] = workspace.runs()
    assert (json.loads(first)["run_id"], json.loads(first)["status"], second) == (folder.id, "promoted", "")
    assert load_run(folder).environment.ranks == 2
    assert [entry.reply.attempt for entry in read_journal(folder)[2].entries if entry.accepted] == [1, 2]
