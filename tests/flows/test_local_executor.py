import contextlib

import psutil
import pytest

from jepaflow.configs.section import Value
from jepaflow.flows.runtime.executors import local

JOB = """
import os
from jepaflow.configs.section import Value
from jepaflow.tasks.training import device

class Seen(Value):
    pid: int
    number: int

def look(request: Value, heartbeat):
    return Seen(pid=os.getpid(), number=device._worker_number)
"""


class Seen(Value):
    pid: int
    number: int


@pytest.mark.slow
@pytest.mark.parametrize("forks", [True, False], ids=["forked", "as on macOS"])
def test_workers_have_numbers_of_their_own_and_one_that_dies_is_replaced(forks, monkeypatch, tmp_path, eventually):
    def seen(messages):
        return Seen.model_validate_json(next(each["reply"] for each in messages if "reply" in each))

    def gone(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        return True

    (tmp_path / "job.py").write_text(JOB)
    monkeypatch.setattr(local, "FORKS", forks)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with contextlib.closing(local.LocalExecutor()) as workers:
        first, second = map(seen, [workers.start("job:look", "{}") for _ in range(2)])
        psutil.Process(first.pid).kill()
        eventually(lambda: gone(first.pid))
        kept, new = map(seen, [workers.start("job:look", "{}") for _ in range(2)])
    assert [each.number for each in (first, second, kept, new)] == [0, 1, 1, 0] and kept.pid == second.pid
    eventually(lambda: gone(kept.pid) and gone(new.pid))
