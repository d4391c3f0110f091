"""`make bench [PARTS="…"]`: measure the parts in turn, and rewrite the table and the plot in docs/."""

import json
import sys
from pathlib import Path

from bench import federating, frozen, race, start_up, throughput, whole_runs
from bench.plot import plot_race
from bench.table import rewrite_table

DOCS = Path(__file__).resolve().parents[2] / "docs"
RESULTS = Path(__file__).with_name("results")
PARTS = {
    "install": start_up.install,
    "predict": start_up.predict,
    "frozen": frozen.frozen,
    "throughput": throughput.throughput,
    "peer": race.race_peer,
    "ours": race.race_ours,
    "demo": whole_runs.demo,
    "fashion": whole_runs.fashion,
    "federating": federating.federating,
    "eurosat": whole_runs.eurosat,
    "ijepa": whole_runs.ijepa,
}


def main() -> None:
    if unknown := set(sys.argv[1:]) - {*PARTS, "page"}:
        sys.exit(f"No such part: {', '.join(unknown)}. Choose from {', '.join(PARTS)}, or `page` to measure nothing.")
    RESULTS.mkdir(exist_ok=True)
    for name in sys.argv[1:] or PARTS:
        if name in PARTS:
            (RESULTS / f"{name}.json").write_text(json.dumps(figures := PARTS[name](), indent=1) + "\n")
            print(name, figures, flush=True)
    results = {path.stem: json.loads(path.read_text()) for path in RESULTS.glob("*.json")}
    if missing := [name for name in PARTS if name not in results]:
        print(f"The docs are rewritten once these are measured too: {', '.join(missing)}")
        return
    rewrite_table(DOCS / "benchmarks.md", results)
    plot_race(DOCS / "race.png", results)


if __name__ == "__main__":
    main()
