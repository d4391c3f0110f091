"""A coordinator and three hospitals with BIDMC, each on a machine of its own, and S3 between them."""

import json
import re
import subprocess
import sys
import zlib
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

from jepaflow.configs.loading import load_config
from jepaflow.configs.support.workspace import RunFolder, Workspace
from jepaflow.flows.runtime.executors.local import LocalExecutor
from jepaflow.tasks.data.cache.dataset import open_dataset
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.experiments.sweep.rounds import rounds_of
from jepaflow.tasks.federation.attempts import ask_site
from jepaflow.tasks.federation.planning import plan_run
from jepaflow.tasks.run.journal import read_journal

from .namespaces import network
from .servers import S3Server

pytestmark = [pytest.mark.slow, pytest.mark.long]

JEPAFLOW = (sys.executable, "-P", "-m", "jepaflow")
SITES = ("north", "south", "east")
STORE = f"{S3Server.url}/study"
PATIENT = r"matched wdb ID: (\S+)"
ROUNDS = 10
CONFIG = {
    "extends": "ecg-ppg",
    "name": "wards",
    "data": {"holdout": 0.3},
    "train": {"steps": 360, "threads": 1},
    "federation": {"rounds": ROUNDS, "retries": 0},
    "verification": {"every": 3},
}


def policy(site):
    """That of docs/remote-sites.md, in SeaweedFS's words."""
    study = STORE.removeprefix("s3://")
    own = f"{study}/sites/{site}"
    return [f"Read:{study}/shelves/*", f"Read:{own}/*", f"List:{own}/*", f"Write:{own}/answers/*"]


def deal_out(bidmc, hosts):
    """Each patient's recordings go to one hospital. Returns every record's and patient's name."""
    patients = {path.name[:-8]: re.search(PATIENT, path.read_text())[1] for path in bidmc.glob("*_Fix.txt")}
    for record, patient in patients.items():
        folder = hosts[sorted(set(patients.values())).index(patient) % len(hosts)].home / "records"
        folder.mkdir(exist_ok=True)
        for path in bidmc.glob(f"{record}_*"):
            (folder / path.name).symlink_to(path)
    return {*patients, *patients.values()}


def own_data(host):
    records = host.home / "records"
    return {
        "source": str(records),
        "labels": {"path": f"{records}/*_Numerics.csv", "time": "Time [s]", "columns": ["HR"]},
        "group": {"path": f"{records}/*_Fix.txt", "pattern": PATIENT},
    }


def said(host, *arguments, **options):
    done = host.run(*JEPAFLOW, *arguments, "--json", **options)
    assert done.returncode == 0, done.stdout
    return json.loads(done.stdout)


def left_out(history, site):
    entries = ((record.round, record.by_site[site]) for record in history[1:])
    return {number: entry.rejection.reason for number, entry in entries if entry.rejection}


@pytest.fixture(scope="module")
def study(tmp_path_factory, shared_data, eventually):
    with network(tmp_path_factory.mktemp("hosts")) as add_host:
        cloud, coordinator, *sites = map(add_host, ("cloud", "coordinator", *SITES))
        names = deal_out(shared_data / "bidmc", sites)
        for folder in (shared_data, *(site.home for site in sites)):
            coordinator.hide(folder)
        with S3Server(inside=cloud.enter, host=cloud.address, users={name: policy(name) for name in SITES}) as s3:
            ours, keys, serving = said(coordinator, "site", "key")["key"], {}, []
            for site in sites:
                given = ("--data", "records", "--kind", "signal", "--store", STORE, "--coordinator", ours)
                keys[site.name] = {"key": said(site, "site", "init", site.name, *given)["key"]}
                settings = yaml.safe_load((site.home / "site.yaml").read_text())
                settings["data"] |= own_data(site)
                (site.home / "site.yaml").write_text(yaml.safe_dump(settings))
                serving.append(site.start(*JEPAFLOW, "site", "serve", env=s3.environment(site.name)))
            checked = said(sites[0], "site", "check", env=s3.environment("north"))

            federation = CONFIG["federation"] | {"sites": keys}
            config = CONFIG | {"federation": federation, "runner": {"store": STORE, "patience": 25}}
            (coordinator.home / "study.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
            with (coordinator.home / "log").open("w") as log:
                options = {"env": s3.environment(), "stdout": subprocess.PIPE, "stderr": log}
                run = coordinator.start(*JEPAFLOW, "run", "study.yaml", "--json", **options)
            workspace = Workspace(coordinator.home / ".jepaflow")

            def history():
                assert run.poll() is None, (coordinator.home / "log").read_text()
                return read_journal(workspace.runs()[0]) if workspace.runs() else []

            eventually(lambda: len(history()) > 1, 900)
            sites[2].cut()
            eventually(lambda: len(left_out(history(), 2)) == 2, 600)
            sites[2].mend()
            summary = json.loads(run.communicate(timeout=1200)[0])
            assert all(process.poll() is None for process in serving)
            yield SimpleNamespace(
                summary=summary,
                history=read_journal(workspace.runs()[0]),
                checked=checked,
                names=names,
                coordinator=coordinator,
                sites=sites,
                s3=s3,
            )


def test_a_coordinator_without_data_registers_a_champion(study):
    summary = study.summary
    assert (summary["status"], summary["model_uri"]) == ("promoted", "models:/wards/1"), summary
    (probe,) = summary["probes"]
    assert (probe["target"], probe["kind"], probe["raw"]) == ("HR", "ridge", None)
    assert probe["trained"] < probe["untrained"] and probe["n"] > 400
    assert summary["spectral"]["rankme"] > 5
    # Cross-fitted on nine patients, the ratio's interval is all of [0, 1]: only the pooling and the fit can be held to.
    recovered = summary["recoverability"]["HR"]
    assert recovered["samples"] == probe["n"]
    assert max(0.9, recovered["energy_ratio"]) < recovered["in_sample"]
    assert study.checked["labels"][0]["name"] == "HR" and study.checked["warnings"] == []


def test_a_site_that_is_cut_off_for_two_rounds_rejoins(study):
    missed = left_out(study.history, 2)
    assert list(missed.values())[:3] == ["hang", "hang", "resting"] and max(missed) < ROUNDS
    assert [record.outcome for record in study.history] == ["applied"] * (ROUNDS + 1)
    assert ("hang", "east") in [(fault["cause"], fault["site"]) for fault in study.summary["faults"]]


def prepared_folder(site):
    (marker,) = site.home.glob(".jepaflow/cache/*/prepared/*/prepared.json")
    return marker.parent


def test_local_workers_that_miss_the_same_rounds_reach_the_same_weights(study, tmp_path):
    missed = left_out(study.history, 2)
    inject = [{"fault": "crash", "site": "east", "from_round": number, "to_round": number} for number in missed]
    sources = {site.name: {"source": str(prepared_folder(site))} for site in study.sites}
    config = load_config(CONFIG | {"federation": CONFIG["federation"] | {"sites": sources}, "inject": inject})
    run, rejoined = plan_run(config, prepare_data(config, tmp_path / "cache")), max(missed) + 1
    with closing(LocalExecutor()) as workers:
        ask = partial(map, lambda request: ask_site(workers, request, config.federation))
        history = list(islice(rounds_of(RunFolder(tmp_path / "run"), run, ask), rejoined + 1))
    assert [record.weights_hash for record in history] == [each.weights_hash for each in study.history[: rejoined + 1]]


def contents(folder):
    """Every file, and whatever is gzipped inside one. SeaweedFS only appends, so this has deleted objects too."""
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        yield (content := path.read_bytes())
        for found in re.finditer(b"\x1f\x8b\x08", content):
            with suppress(zlib.error):
                yield zlib.decompressobj(31).decompress(memoryview(content)[found.start() :])


def holds_any(content, marks):
    """Whether one of `marks`, each of 8 or 16 bytes, stands anywhere in it."""
    heads = np.frombuffer(b"".join(mark[:8] for mark in marks), np.uint64)
    likely = np.zeros(1 << 24, bool)
    likely[heads % (2**24 - 3)] = True
    for shift in range(min(8, len(content) - 7)):
        words = np.frombuffer(content, np.uint64, (len(content) - shift) // 8, shift)
        places = np.flatnonzero(likely[words % (2**24 - 3)])
        starts = shift + 8 * places[np.isin(words[places], heads)]
        if any(content[start : start + size] in marks for start in starts for size in (8, 16)):
            return True
    return False


def test_no_sample_and_no_name_is_in_the_store_mlflow_prefect_or_the_report(study):
    marks = set()
    for site in study.sites:
        dataset = open_dataset(prepared_folder(site))
        table = dataset.table[dataset.table["dropped"] == 0]
        stretches = dataset.read(table["pack"], table["row"])[:, :, 100:108].reshape(-1, 8)
        marks |= {each.tobytes() for each in (*stretches, *stretches[:, :4].astype(np.float32))}
        marks |= {each.tobytes() for each in (*table["id"], *table["group"])}
    # A patient's name is short enough to stand by chance in a hash or in base64, but not as a word.
    words = re.compile(rb"bidmc|/records|(?<![\w+/])s\d{5}(?![\w+/])")
    assert all(words.match(name.encode()) for name in study.names)

    def private(content):
        found = {word.decode() for word in words.findall(content)} & {*study.names, "bidmc", "/records"}
        return found, holds_any(content, marks)

    at_home = private(b"".join(contents(study.sites[0].home / ".jepaflow" / "cache")))
    assert at_home[0] and at_home[1]
    kept = {path.name for path in study.coordinator.home.rglob("*")}
    assert {"mlflow.db", "prefect.db", "report.html", "log"} <= kept
    for place in (study.s3.folder, study.coordinator.home):
        everything = b"".join(contents(place))
        assert study.history[1].entries[0].reply.update.encode() in everything
        assert private(everything) == (set(), False), place
