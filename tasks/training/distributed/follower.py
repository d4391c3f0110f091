"""The program of a rank that rank 0 started."""

import ctypes
import signal
import sys

PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for rank 0 to act on
    if sys.platform == "linux":  # so that even a rank that is stuck frees its GPU
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    from jepaflow.tasks.training.distributed.process_group import ParentLink
    from jepaflow.tasks.training.distributed.ranks import follow

    follow(ParentLink(*map(int, sys.argv[1:])))
