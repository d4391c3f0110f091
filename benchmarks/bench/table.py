"""The table of docs/benchmarks.md, which stands between two marks."""

import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import mean, median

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
    for precision, rates in found["rates"].items():
        for name, key in (("one site on all cores", "one_site"), ("a site on each core", "a_site_a_core")):
            ours = f"{rates[key]:,.0f}: {rates[key] / rates['lightly']:.1f}×"
            if precision == "float32":
                share = rates[key] * found["operations_an_image"] / found["gemm_peak"]
                ours += f", {share:.0%} of the peak of {found['gemm_peak'] / 1e9:.0f} GFLOP/s"
            yield f"images a second in {precision}, {name}", ours, f"lightly {rates['lightly']:,.0f}"


def race_rows(ours: list[dict], peer: list[dict]) -> Iterator[Row]:
    """Each side's time ends at its first probed round that reaches the goal."""
    our_times, times = (
        [min((at for at, many, _ in run[key] if many >= GOAL), default=math.inf) for run in runs]
        for runs, key in ((ours, "curve"), (peer, "third_layer"))
    )
    whole = [run["seconds"] if run["curve"][-1][1] >= GOAL else math.inf for run in ours]
    for what, own in (("weights", our_times), ("a verified, registered model", whole)):
        sooner = f"{each(own)}: {mean(times) / mean(own):.1f}× as soon"
        yield f"seconds to {what} at {GOAL}%, by seed", sooner, f"the peer's weights {each(times)}"
    best, last = (pair(run[key][-1][1:] for run in peer) for key in ("third_layer", "curve"))
    yield (
        "accuracy at the end",
        pair(run["curve"][-1][1:] for run in ours),
        f"the peer {best}; at its last layer {last}",
    )
    yield "accuracy of the same encoder untrained", pair(run["untrained"] for run in ours), ""
    yield "whole command", cost(ours), f"the peer {cost(peer)}"


def probe_row(name: str, runs: list[dict], kind: str) -> Row:
    probes = [next(probe for probe in run["probes"] if probe["kind"] == kind) for run in runs]
    trained, untrained, raw = (mean(probe[key] for probe in probes) for key in ("trained", "untrained", "raw"))
    ours = f"{trained:.1%} in {each(run['seconds'] for run in runs)} s"
    return name, ours, f"untrained {untrained:.1%}, raw pixels {raw:.1%}"


def start_up_rows(results: dict) -> Iterator[Row]:
    install, demo, predict = results["install"], results["demo"], results["predict"]
    yield "`make demo`'s install", f"{install['seconds']:.0f} s, {install['gigabytes']:.1f} GB", ""
    whole, rounds = (median(run[key] for run in demo["runs"]) for key in ("seconds", "rounds"))
    imports = f"importing torch, MLflow and Prefect {demo['imports']:.1f} s"
    for name, seconds in (
        ("`jepaflow run`, the whole command", whole),
        ("its time outside the rounds", whole - rounds),
    ):
        yield name, f"{seconds:.1f} s: {seconds / demo['imports']:.1f}×", imports
    ours = f"{predict['seconds']:.1f} s: {predict['seconds'] / predict['imports']:.1f}×"
    yield "`predict` on one image", ours, f"importing torch {predict['imports']:.1f} s"


def rows(results: dict) -> Iterator[Row]:
    yield from start_up_rows(results)
    frozen = results["frozen"]
    ours, bare = f"{frozen['ours']:.0f}: {frozen['ours'] / frozen['bare']:.2f}×", f"a bare loop {frozen['bare']:.0f}"
    yield f"`adapt`'s frozen passes a second, at {frozen['side']} pixels", ours, bare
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
