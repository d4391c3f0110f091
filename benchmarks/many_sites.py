"""Time and memory of FedAvg rounds as sites are added, each site doing the same work.

python benchmarks/many_sites.py
"""

from commands import FOUR_LAYERS, empty_workspace, measure, settings

ROUNDS = 3
STEPS_A_ROUND = 2


def main() -> None:
    with empty_workspace():
        for sites in (10, 30, 100):
            work = f"train.steps={sites * ROUNDS * STEPS_A_ROUND}"
            shape = (f"federation.sites={sites}", f"federation.rounds={ROUNDS}", "federation.partition=iid")
            run = measure(["run", FOUR_LAYERS, *settings(work, *shape, "data.labels=none", f"name=sites-{sites}")])
            a_round = run.summary["seconds"]["training"] / ROUNDS
            print(
                f"{sites} sites: {a_round:.1f} s a round, {a_round / sites:.3f} s a site; {run.seconds:.0f} s in all; "
                f"coordinator {run.coordinator_gigabytes:.2f} GB, all processes {run.gigabytes:.2f} GB; "
                f"{len(run.summary['rejections'])} updates rejected; {run.summary['status']}",
                flush=True,
            )


if __name__ == "__main__":
    main()
