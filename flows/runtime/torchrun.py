"""A run under torchrun: rank 0 is the coordinator, and the other processes only train."""

import atexit
import os
import sys

from jepaflow.configs.support.torchrun import JOINED, Torchrun


def take_torchrun_role() -> None:
    """Returns in rank 0, and outside torchrun. Any other rank serves until rank 0's process ends, and then exits."""
    torchrun = Torchrun.found()
    if not torchrun or Torchrun.joined():
        return
    from jepaflow.tasks.training.distributed.process_group import TorchrunGroup, TorchrunLink
    from jepaflow.tasks.training.distributed.ranks import follow

    if torchrun.rank:
        follow(TorchrunLink(torchrun))
        sys.exit(0)
    os.environ[JOINED] = "1"
    atexit.register(TorchrunGroup(torchrun, torchrun.ranks).send, {})  # an empty request ends the other ranks
