"""How many honest updates screening rejects on the digits preset, and what screening costs in training steps.

python benchmarks/honest_sites.py
"""

import functools
import time

import torch
from harness import train_in_process
from study import Row, described, saved

from jepaflow.configs.loading import load_config
from jepaflow.tasks.federation.attempts import site_request
from jepaflow.tasks.federation.screening.screen import screen
from jepaflow.tasks.federation.site import train_locally

# Not the seeds that screening's thresholds were set on.
RUNS = (("dirichlet", 1), ("by_class", 2))


def measure(partition: str, seed: int) -> Row:
    trained = train_in_process(
        load_config("digits", {"seed": seed, "train.threads": 1, "federation.partition": partition})
    )
    folder, run, (*history, last) = trained.folder, trained.run, trained.history
    began = time.process_time()
    screen(folder, run, history, [entry.reply for entry in last.entries])
    screened = time.process_time()
    train_locally(run, site_request(folder, history, 0), lambda: None)
    an_update, a_step = (screened - began) / len(last.entries), (time.process_time() - screened) / run.local_steps
    return {"steps_an_update": an_update / a_step} | described(trained, probed=False)


def main() -> None:
    torch.set_num_threads(1)
    for partition, seed in RUNS:
        row = saved("honest_sites", partition, functools.partial(measure, partition, seed))
        print(
            f"{partition}, seed {seed}: {sum(row['rejected'].values())} of {sum(row['asked'].values())} rejected; "
            f"rounds {row['outcomes']}; screening an update costs {row['steps_an_update']:.1f} training steps",
            flush=True,
        )


if __name__ == "__main__":
    main()
