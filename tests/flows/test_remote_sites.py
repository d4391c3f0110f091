"""A coordinator and hospitals with BIDMC, each on a host of its own, and S3 between them."""

import json
import re
import subprocess
import sys
import zlib
from contextlib import closing, contextmanager, suppress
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
from jepaflow.tasks.experiments.trial import rounds_of
from jepaflow.tasks.federation.attempts import ask_site
from jepaflow.tasks.federation.planning import plan_run
from jepaflow.tasks.run.journal import read_journal

from .namespaces import network
from .servers import S3Server

pytestmark = pytest.mark.slow

JEPAFLOW = (sys.executable, "-P", "-m", "jepaflow")
STORE = f"{S3Server.url}/study"
PATIENT = r"matched wdb ID: (\S+)"
TIMEOUT = 1200
CONFIG = {
    "extends": "ecg-ppg",
    "name": "wards",
    # Recoverability is cross-fitted by patient within the hold-out, so that needs many: this holds out 27 of 46.
    "data": {"holdout": 0.8},
    "model": {"width": 32},
    "train": {"steps": 360, "threads": 1},
    "verification": {"every": 5},
}


def policy(site):
    """The bucket policy of docs/remote-sites.md, as SeaweedFS actions."""
    study = STORE.removeprefix("s3://")
    own = f"{study}/sites/{site}"
    return [f"Read:{study}/shelves/*", f"Read:{own}/*", f"List:{own}/*", f"Write:{own}/answers/*"]


def divide_patients(bidmc, hosts):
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


def json_from(host, *arguments, **options):
    done = host.run(*JEPAFLOW, *arguments, "--json", **options)
    assert done.returncode == 0, done.stdout
    return json.loads(done.stdout)


def start_site(site, coordinator_key, s3):
    """Returns its public key and its server's process."""
    given = ("--data", "records", "--kind", "signal", "--store", STORE, "--coordinator", coordinator_key)
    key = json_from(site, "site", "init", site.name, *given)["key"]
    settings = yaml.safe_load((site.home / "site.yaml").read_text())
    settings["data"] |= own_data(site)
    (site.home / "site.yaml").write_text(yaml.safe_dump(settings))
    return key, site.start(*JEPAFLOW, "site", "serve", env=s3.environment(site.name))


@contextmanager
def started_study(folder, shared_data, site_names, rounds, patience):
    """Yields while the run goes on. `history()` reads its journal, and `wait()` returns its summary."""
    with network(folder) as add_host:
        cloud, coordinator, *sites = map(add_host, ("cloud", "coordinator", *site_names))
        names = divide_patients(shared_data / "bidmc", sites)
        for hidden in (shared_data, *(site.home for site in sites)):
            coordinator.hide(hidden)
        with S3Server(inside=cloud.enter, host=cloud.address, users={name: policy(name) for name in site_names}) as s3:
            coordinator_key = json_from(coordinator, "site", "key")["key"]
            keys, servers = zip(*(start_site(site, coordinator_key, s3) for site in sites), strict=True)
            named = {name: {"key": key} for name, key in zip(site_names, keys, strict=True)}
            federation = {"rounds": rounds, "retries": 0}
            config = CONFIG | {
                "federation": federation | {"sites": named},
                "runner": {"store": STORE, "patience": patience},
            }
            (coordinator.home / "study.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
            log, workspace = coordinator.home / "log", Workspace(coordinator.home / ".jepaflow")
            with log.open("w") as errors:
                options = {"env": s3.environment(), "stdout": subprocess.PIPE, "stderr": errors}
                run = coordinator.start(*JEPAFLOW, "run", "study.yaml", "--json", **options)

            def history():
                assert run.poll() in (None, 0), log.read_text()
                return read_journal(workspace.runs()[0]) if workspace.runs() else []

            def wait():
                output = run.communicate(timeout=TIMEOUT)[0]
                assert run.returncode == 0, output + log.read_text()
                assert all(server.poll() is None for server in servers)
                return json.loads(output)

            yield SimpleNamespace(
                history=history,
                wait=wait,
                federation=federation,
                names=names,
                coordinator=coordinator,
                sites=sites,
                s3=s3,
            )


@pytest.fixture(scope="module")
def study(tmp_path_factory, shared_data):
    with started_study(tmp_path_factory.mktemp("hosts"), shared_data, ("north", "south"), 5, TIMEOUT) as study:
        study.summary = study.wait()
        yield study


def test_a_coordinator_without_data_registers_a_champion(study):
    summary = study.summary
    assert (summary["status"], summary["model_uri"]) == ("promoted", "models:/wards/1"), summary
    assert [site["rounds_accepted"] for site in summary["sites"]] == [5, 5]
    assert summary["probes"] and summary["spectral"]["rankme"] > 5
    for probe in summary["probes"]:
        assert probe["target"] == "HR" and probe["trained"] < probe["untrained"]


def test_heart_rate_is_recovered_for_patients_that_the_readout_was_not_fitted_on(study):
    recovered = study.summary["recoverability"]["HR"]
    assert recovered["samples"] == study.summary["probes"][0]["n"] > 1500
    # Trained encoders reach about 0.89, with an interval from about 0.75.
    assert 0.7 < recovered["energy_ratio"] < recovered["in_sample"]
    assert recovered["interval"][0] > 0.5


def test_site_check_finds_the_labels_and_accepts_the_documented_policy(study):
    checked = json_from(study.sites[0], "site", "check", env=study.s3.environment("north"))
    assert checked["labels"][0]["name"] == "HR" and checked["warnings"] == []


def prepared_folder(site):
    (marker,) = site.home.glob(".jepaflow/cache/*/prepared/*/prepared.json")
    return marker.parent


def assert_local_workers_reach_the_same_weights(study, folder, rounds, inject=()):
    sources = {site.name: {"source": str(prepared_folder(site))} for site in study.sites}
    config = load_config(CONFIG | {"federation": study.federation | {"sites": sources}, "inject": list(inject)})
    run = plan_run(config, prepare_data(config, folder / "cache"))
    with closing(LocalExecutor()) as workers:
        ask = partial(map, lambda request: ask_site(workers, request, config.federation))
        local = [record.weights_hash for record in islice(rounds_of(RunFolder(folder / "run"), run, ask), rounds + 1)]
    assert local == [record.weights_hash for record in study.history()[: rounds + 1]]


def test_local_workers_reach_the_same_weights(study, tmp_path):
    # The second round is the first to use the optimizer state that a site kept.
    assert_local_workers_reach_the_same_weights(study, tmp_path, rounds=2)


def contents(folder):
    """Every file, and whatever is gzipped inside one. SeaweedFS only appends, so this has deleted objects too."""
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        yield (content := path.read_bytes())
        for found in re.finditer(b"\x1f\x8b\x08", content):
            with suppress(zlib.error):
                yield zlib.decompressobj(31).decompress(memoryview(content)[found.start() :])


def holds_any(content, patterns):
    """Whether one of `patterns`, each of 8 or 16 bytes, stands anywhere in it."""
    heads = np.frombuffer(b"".join(pattern[:8] for pattern in patterns), np.uint64)
    likely = np.zeros(1 << 24, bool)
    likely[heads % (2**24 - 3)] = True
    for shift in range(min(8, len(content) - 7)):
        words = np.frombuffer(content, np.uint64, (len(content) - shift) // 8, shift)
        places = np.flatnonzero(likely[words % (2**24 - 3)])
        starts = shift + 8 * places[np.isin(words[places], heads)]
        if any(content[start : start + size] in patterns for start in starts for size in (8, 16)):
            return True
    return False


def assert_nothing_private_left_the_sites(study):
    patterns = set()
    for site in study.sites:
        dataset = open_dataset(prepared_folder(site))
        table = dataset.table[dataset.table["dropped"] == 0]
        excerpts = dataset.read(table["pack"], table["row"])[:, :, 100:108].reshape(-1, 8)
        patterns |= {each.tobytes() for each in (*excerpts, *excerpts[:, :4].astype(np.float32))}
        patterns |= {each.tobytes() for each in (*table["id"], *table["group"])}
    # A patient's name is short enough to stand by chance in a hash or in base64, but not as a word.
    words = re.compile(rb"bidmc|/records|(?<![\w+/])s\d{5}(?![\w+/])")
    assert all(words.match(name.encode()) for name in study.names)

    def private(content):
        found = {word.decode() for word in words.findall(content)} & {*study.names, "bidmc", "/records"}
        return found, holds_any(content, patterns)

    at_site = private(b"".join(contents(study.sites[0].home / ".jepaflow" / "cache")))
    assert at_site[0] and at_site[1]
    kept = {path.name for path in study.coordinator.home.rglob("*")}
    assert {"mlflow.db", "prefect.db", "report.html", "log"} <= kept
    for place in (study.s3.folder, study.coordinator.home):
        everything = b"".join(contents(place))
        assert study.history()[1].entries[0].reply.update.encode() in everything
        assert private(everything) == (set(), False), place


def test_no_sample_and_no_name_is_in_the_store_mlflow_prefect_or_the_report(study):
    assert_nothing_private_left_the_sites(study)


def missed_rounds(history, site):
    entries = ((record.round, record.by_site[site]) for record in history[1:])
    return {number: entry.rejection.reason for number, entry in entries if entry.rejection}


@pytest.mark.long
def test_a_site_that_is_cut_off_rejoins_and_local_workers_that_miss_its_rounds_agree(tmp_path, shared_data, eventually):
    rounds = 10
    with started_study(tmp_path / "hosts", shared_data, ("north", "south", "east"), rounds, patience=25) as study:
        eventually(lambda: len(study.history()) > 1, TIMEOUT)
        study.sites[2].cut()
        eventually(lambda: len(missed_rounds(study.history(), 2)) == 2, TIMEOUT)
        study.sites[2].reconnect()
        summary, history = study.wait(), study.history()
        missed = missed_rounds(history, 2)
        assert summary["status"] == "promoted"
        assert list(missed.values())[:3] == ["hang", "hang", "resting"] and max(missed) < rounds
        assert [record.outcome for record in history] == ["applied"] * (rounds + 1)
        assert ("hang", "east") in [(fault["cause"], fault["site"]) for fault in summary["faults"]]
        crashes = [{"fault": "crash", "site": "east", "from_round": number, "to_round": number} for number in missed]
        assert_local_workers_reach_the_same_weights(study, tmp_path, max(missed) + 1, crashes)
        assert_nothing_private_left_the_sites(study)
