"""The table of docs/benchmarks.md, which stands between two marks."""

import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import mean

GOAL = 87.0
MARK = "<!-- make bench -->"
Row = tuple[str, str, str]


def each(values: Iterable[float], digits: int = 0) -> str:
    return ", ".join("never" if math.isinf(value) else f"{value:.{digits}f}" for value in values)


def pair(accuracies: Iterable[Iterable[float]]) -> str:
    return " / ".join(f"{mean(column):.1f}%" for column in zip(*accuracies, strict=True))


def cost(runs: list[dict]) -> str:
    return f"{mean(run['seconds'] for run in runs):.0f} s, {max(run['gigabytes'] for run in runs):.2f} GB"


def throughput_rows(found: dict) -> Iterator[Row]:
    lightly = max(found["lightly"].values())
    for name, key in (("one site on all cores", "one_site"), ("a site on each core", "a_site_a_core")):
        share = found[key] * found["operations_an_image"] / found["gemm_peak"]
        ours = f"{found[key]:,.0f}: {found[key] / lightly:.1f}×, {share:.0%} of {found['gemm_peak'] / 1e9:.0f} GFLOP/s"
        yield f"images a second, {name}", ours, f"lightly {lightly:,.0f}"


def race_rows(ours: list[dict], peer: list[dict]) -> Iterator[Row]:
    """jepaflow's time is its whole command's. The peer may stop at the first probed round that reaches the goal."""
    our_times = [run["seconds"] if run["curve"][-1][1] >= GOAL else math.inf for run in ours]
    for key, how in (("curve", ""), ("third_layer", ", the peer read at its third layer")):
        times = [min((at for at, many, _ in run[key] if many >= GOAL), default=math.inf) for run in peer]
        # A run that never got there took longer than its whole command.
        ratio = mean(min(at, run["seconds"]) for at, run in zip(times, peer, strict=True)) / mean(our_times)
        sooner = f"{'over ' if math.inf in times else ''}{ratio:.1f}× sooner"
        yield f"seconds to {GOAL}%, by seed{how}", f"{each(our_times)}: {sooner}", f"lightly + Flower {each(times)}"
        ends = (f"{pair(run[line][-1][1:] for run in runs)}" for runs, line in ((ours, "curve"), (peer, key)))
        yield f"accuracy at the end{how}", next(ends), f"lightly + Flower {next(ends)}"
    yield "accuracy of the same encoder untrained", pair(run["untrained"] for run in ours), ""
    yield "whole command", cost(ours), f"lightly + Flower {cost(peer)}"


def probe_row(name: str, runs: list[dict], kind: str) -> Row:
    probes = [next(probe for probe in run["probes"] if probe["kind"] == kind) for run in runs]
    trained, untrained, raw = (mean(probe[key] for probe in probes) for key in ("trained", "untrained", "raw"))
    ours = f"{trained:.1%} in {each(run['seconds'] for run in runs)} s"
    return name, ours, f"untrained {untrained:.1%}, raw pixels {raw:.1%}"


def rows(results: dict) -> Iterator[Row]:
    yield from throughput_rows(results["throughput"])
    yield from race_rows(results["ours"]["runs"], results["peer"]["runs"])
    demo = results["demo"]["runs"]
    yield probe_row("`jepaflow run`: digits, 5 labels a class", demo, demo[0]["probes"][0]["kind"])
    for name, part in (("`fashion-mnist-long.yaml`", "fashion"), ("`ijepa-cpu.yaml`", "ijepa")):
        run = results[part]
        yield name, f"{pair([run['trained']])} in {run['seconds']:.0f} s", f"untrained {pair([run['untrained']])}"
    long = results["fashion"]
    yield "all but training, in `fashion-mnist-long.yaml`", f"{1 - long['training'] / long['seconds']:.0%}", ""
    runs = results["federating"]["runs"]
    best_alone = pair(max(run["alone"], key=lambda accuracies: accuracies[1]) for run in runs)
    rivals = f"central {pair(run['central'] for run in runs)}, best site alone {best_alone}"
    yield "four sites together, on as many images", pair(run["federated"] for run in runs), rivals
    yield probe_row("`eurosat.yaml`, held out", [results["eurosat"]], "linear")


def rewrite_table(page: Path, results: dict) -> None:
    lines = ["| | jepaflow | beside it |", "|---|---|---|", *(f"| {' | '.join(row)} |" for row in rows(results))]
    block = "\n".join([MARK, *lines, "", MARK])
    page.write_text(re.sub(f"{MARK}.*{MARK}", lambda _: block, page.read_text(), flags=re.DOTALL))
