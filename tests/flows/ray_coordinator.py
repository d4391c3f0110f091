"""Run by test_ray.py on a cluster's head: for each line of its input, asks one site for a run's first round."""

import json
import sys
import time
from pathlib import Path

from jepaflow.configs.loading import load_config
from jepaflow.flows.runtime.executors.registry import executor_for
from jepaflow.tasks.run.executor import SiteFailure
from jepaflow.tasks.run.journal import SiteReply, SiteRequest

with executor_for(load_config(Path(sys.argv[1]))) as executor:
    for line in sys.stdin:
        call, began = json.loads(line), time.monotonic()
        try:
            request = SiteRequest(**call["request"])
            outcome = {"update": executor.call("train", request, SiteReply, call["deadline"], call["site"]).update}
        except SiteFailure as failure:
            outcome = {"reason": failure.reason, "evidence": failure.evidence}
        print("=", json.dumps(outcome | {"seconds": time.monotonic() - began}), flush=True)
