"""How much of a run was training steps."""

import cProfile
import time

import torch

from jepaflow.configs.support.workspace import RunFolder
from jepaflow.tasks.faults.recording.recorder import Recorder
from jepaflow.tasks.federation.attempts import round_requests
from jepaflow.tasks.federation.site import train_site
from jepaflow.tasks.run.description import load_run
from jepaflow.tasks.run.journal import read_journal
from jepaflow.tasks.training import loop


def training_seconds(folder: RunFolder) -> float:
    """The sites' seconds, spread evenly over the workers, less what they spend on shards, recording and validation.

    That share comes from taking the last round again under the profiler.
    """
    run, journal, threads = load_run(folder), read_journal(folder), torch.get_num_threads()
    first, *others = round_requests(folder, run, journal[:-1])[0]
    train_site(first, lambda: None)  # a process's first round has imports to make
    began = time.perf_counter()
    with cProfile.Profile() as profile:
        for request in others:
            train_site(request, lambda: None)
    whole, spent = time.perf_counter() - began, {entry.code: entry.totaltime for entry in profile.getstats()}
    torch.set_num_threads(threads)
    steps = spent[loop.train.__code__] - spent[Recorder.read_gradients.__code__]
    return steps / whole * sum(entry.reply.seconds for record in journal for entry in record.entries) / run.workers
