"""The program of a rank that rank 0 started."""

import signal
import sys

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for rank 0 to act on
    from jepaflow.tasks.training.crews import ParentLink
    from jepaflow.tasks.training.ranks import follow

    follow(ParentLink(*map(int, sys.argv[1:])))
