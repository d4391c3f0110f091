"""What each remote site gains by joining, by balanced accuracy on a third of its images that no run sees.

    python benchmarks/site_gains.py STUDY [--seeds N...] [--secure]

STUDY is office-caltech or blood-labs (`adapt`), or eurosat (from scratch, at 16 sites). A seed draws each site's test
set and labels. The sites set `limits.fewest_samples: 1`, since with 15 labels they could name no class otherwise. They
are threads with real workers, and share a folder as their bucket. `--secure` runs each seed masked too.
"""

import argparse
import contextlib
import os
import shutil
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from adapt import DATA, embedded
from commands import measure
from sklearn.metrics import recall_score

from jepaflow.configs.loading import load_config
from jepaflow.configs.site import site_settings
from jepaflow.configs.support.workspace import Workspace
from jepaflow.configs.yaml_reader import dump_yaml
from jepaflow.flows.runtime.executors.local import LocalExecutor
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.delivery.alone import trained_alone
from jepaflow.tasks.evaluation.candidate import Candidate
from jepaflow.tasks.evaluation.cross_validation import cross_validate
from jepaflow.tasks.evaluation.head_sums import Labelled
from jepaflow.tasks.evaluation.head_validation import Embedded, one_blas_thread
from jepaflow.tasks.evaluation.pool import Pool
from jepaflow.tasks.evaluation.site_scores import Announcement, DeliveryRequest
from jepaflow.tasks.registry.card import StoredModel
from jepaflow.tasks.registry.initial_weights import resolve_init
from jepaflow.tasks.registry.versions import load_model
from jepaflow.tasks.remote.keys import coordinator_key_path, create_key, peer_key_text, public_text, read_key
from jepaflow.tasks.remote.server import Server
from jepaflow.tasks.remote.site_jobs import SiteWork
from jepaflow.tasks.remote.site_models import versions_folder

LABELS, ALONE_STEPS = 15, 250
EUROSAT_SITES, EUROSAT_IMAGES, EUROSAT_SKEW = 16, 150, 0.5
CONFIGS = {
    "office-caltech": {"extends": "adapt"},
    "blood-labs": {"extends": "adapt", "views": {"turns": True}},
    "eurosat": {"extends": "images", "views": {"turns": True}, "data": {"image_size": 32}, "train": {"steps": 2560}},
}


@dataclass(frozen=True)
class Site:
    name: str
    folder: Path

    @property
    def data(self) -> dict:
        return {"source": str(self.folder / "pool"), "labels": str(self.folder / "labels.csv")}

    def score(self, embedder, head, spec) -> float:
        x, truth = embedded(self.folder / "test", embedder, spec)
        return 100 * recall_score(truth, head.outputs(x)["label"], labels=np.unique(truth), average="macro")

    def score_model(self, model: StoredModel) -> float:
        return self.score(model.objective.embedder(), model.heads[0], model.card.spec)


def images_by_site(study: str, draw: np.random.Generator) -> dict[str, list[Path]]:
    if study != "eurosat":
        return {site.name: sorted(site.glob("*/*.jpg")) for site in sorted((DATA / study).iterdir()) if site.is_dir()}
    classes = [list(draw.permutation(sorted(each.iterdir()))) for each in sorted((DATA / study / "images").iterdir())]
    shares = draw.dirichlet(np.full(len(classes), EUROSAT_SKEW), EUROSAT_SITES)
    picks = (draw.choice(len(classes), EUROSAT_IMAGES, p=each) for each in shares)
    return {f"site-{site}": [classes[place].pop() for place in own] for site, own in enumerate(picks)}


def lay_out(study: str, seed: int, folder: Path) -> list[Site]:
    draw, sites = np.random.default_rng(seed), []
    for name, files in images_by_site(study, draw).items():
        sites.append(site := Site(name, folder / name))
        shutil.rmtree(site.folder, ignore_errors=True)
        rows = ["name,label"]
        for place, file in enumerate(draw.permutation(files)):
            link = site.folder / (f"test/{file.parent.name}" if place % 3 == 0 else "pool") / f"{place}.jpg"
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)
            rows += [f"{link.name},{file.parent.name}"] * (place % 3 > 0 and len(rows) <= LABELS)
        (site.folder / "labels.csv").write_text("\n".join(rows))
    return sites


@contextlib.contextmanager
def serving(sites: list[Site], bucket: str, frozen: str | None, sent: list[int]) -> Iterator[dict]:
    """Yields `federation.sites`. `sent` gets the bytes of each upload."""

    def key_at(path: Path):
        return read_key(path, "") if path.exists() else create_key(path)

    keys = {site.name: key_at(site.folder.with_suffix(".key")) for site in sites}
    common = {"store": bucket, "coordinator": public_text(key_at(coordinator_key_path())), "private_key": "unused"}
    common |= {"limits": {"fewest_samples": 1}, "frozen_models": [frozen] if frozen else []}
    send = SiteWork._send
    SiteWork._send = lambda *given: (sent.append(given[2].manifest(given[3]).stored_bytes), send(*given))[1]
    with contextlib.closing(LocalExecutor()) as workers, contextlib.ExitStack() as stack:
        workers.limit(os.cpu_count())
        stack.callback(setattr, SiteWork, "_send", send)
        for site in sites:
            peers = {name: peer_key_text(key) for name, key in keys.items() if name != site.name}
            own = {"name": site.name, "data": site.data, "secure": {"peers": peers, "required": False}}
            server = Server(site_settings(common | own, site.folder), keys[site.name], workers)
            (thread := threading.Thread(target=server.serve)).start()
            stack.callback(thread.join)
            stack.callback(server.stop)
        yield {name: {"key": public_text(key)} for name, key in keys.items()}


def alone(site: Site, shared: StoredModel) -> dict[str, float]:
    """Every head that the site could fit itself: on each embedding, of its own encoder or an untrained one, with
    self-training offered or not."""
    spec, config = shared.card.spec, load_config(shared.card.config, {"runner": "local", "federation": None})
    config = load_config(config, {f"data.{key}": value for key, value in site.data.items()})
    data = prepare_data(config, Workspace.current().cache, spec=spec)
    pool = Pool.of([Samples(data.sites[0].labelled)])
    labels, groups = pool.labels(data.targets), pool.column(lambda samples: samples.groups)
    labelled, scores = Labelled(data.targets, labels, groups, np.zeros(len(pool), bool), np.isfinite(labels)), {}
    with tempfile.TemporaryDirectory() as scratch, one_blas_thread():
        model = Candidate(config=config, spec=spec, device="cpu", store=scratch, weights=None)
        told = Announcement.model_construct(alone_steps=ALONE_STEPS)
        request = DeliveryRequest.model_construct(
            candidate=model, site=data.sites[0], scratch=scratch, announcement=told
        )
        own = trained_alone(request, lambda: None)
        for name, each in (own.embedding_choices() or {"own encoder": own, "untrained": model}).items():
            features = Embedded.of(each, pool, data)
            features = replace(features, features={"embedding": features.features["embedding"]})
            for way, samples in {"": replace(features, unlabelled=dict), ", self-trained": features}.items():
                head = cross_validate(samples.with_labels(labelled), data.targets)["label"].head
                scores[name + way] = site.score(each.load().embedder(), head, spec)
    return scores


def run(tree: dict, folder: Path) -> dict:
    (folder / "study.yaml").write_text(dump_yaml(tree))
    began, summary = time.time(), measure(["run", str(folder / "study.yaml")]).summary
    print(f"  {summary['status']} in {time.time() - began:.0f} s: {summary['reason']}", flush=True)
    return summary


def one_seed(study: str, seed: int, folder: Path, modes: list[bool]) -> Iterator[tuple[str, str, float]]:
    sites, tree = lay_out(study, seed, folder), CONFIGS[study] | {"seed": seed, "registry": {"promote": False}}
    tree["train"] = tree.get("train", {}) | {"threads": 1}
    remote = {"runner": {"store": f"file://{folder}/bucket"}, "name": study}
    frozen = resolve_init(load_config(tree | remote)).config.model.frozen
    for secure in modes:
        with serving(sites, remote["runner"]["store"], frozen, sent := []) as keys:
            summary = run(tree | remote | {"federation": {"sites": keys, "secure": secure}}, folder)
        print(f"  seed {seed}, {'secure' if secure else 'plain'}: the sites sent {sum(sent) / 1e6:.0f} MB")
        shared, version = load_model(summary["model_uri"]), summary["model_uri"].rpartition("/")[2]
        for site, told in zip(sites, summary["sites"], strict=True):
            given = load_model(str(versions_folder(Workspace.current().path / "sites" / site.name, study) / version))
            yield site.name, "secure " * secure + "given", site.score_model(given)
            yield site.name, "secure " * secure + "shared", site.score_model(shared)
            if not secure:
                print(f"    {site.name} uses {told['uses']}: {told['scores']}")
                yield from ((site.name, f"alone: {way}", score) for way, score in alone(site, shared).items())
    if study == "eurosat":
        tables = [pd.read_csv(site.folder / "labels.csv").assign(site=site.name) for site in sites]
        names = {"name": lambda rows: rows["site"] + "/pool/" + rows["name"]}
        pd.concat(tables).assign(**names).to_csv(folder / "all.csv", columns=["name", "label"], index=False)
        data = tree["data"] | {"source": str(folder), "labels": str(folder / "all.csv"), "exclude": ["test", "bucket"]}
        central = load_model(run(tree | {"name": "central", "data": data}, folder)["model_uri"])
        yield from ((site.name, "central", site.score_model(central)) for site in sites)


def report(scores: dict[tuple[str, str], list[float]]) -> None:
    """A site's best alone is the way that did best on its test sets, so hindsight favours it."""
    table = pd.Series({key: np.mean(each) for key, each in scores.items()}).unstack()
    table["best alone"] = table.filter(like="alone: ").max(axis=1)
    table.loc["mean"] = table.mean()
    print(table.assign(gain=table["given"] - table["best alone"]).round(1).T.to_string(), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=CONFIGS)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--secure", action="store_true")
    options, found = parser.parse_args(), defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("JEPAFLOW_WORKSPACE", f"{scratch}/workspace")
        for each_seed in options.seeds:
            for site_name, model_name, value in one_seed(
                options.study, each_seed, Path(scratch, "sites"), [False, True][: 1 + options.secure]
            ):
                found[site_name, model_name].append(value)
            report(found)
