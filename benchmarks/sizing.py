"""What a round costs a coordinator of remote sites, in bytes and CPU-seconds, on your object store.

python benchmarks/sizing.py s3://BUCKET/PREFIX convnet 10 100 1000
python benchmarks/sizing.py s3://BUCKET/PREFIX vit-l 2 4
python benchmarks/sizing.py file:///PATH vit-l-quarter 2 4

One site really trains, in another process. Every site then sends a slightly scaled copy of its update, with its trace:
what the coordinator does with an update does not depend on how long it took to make.
"""

import multiprocessing
import resource
import sys
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch
from commands import empty_workspace

from jepaflow.configs.loading import load_config
from jepaflow.configs.support.workspace import RunFolder, Workspace
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.evaluation.candidate import candidate_of
from jepaflow.tasks.evaluation.evaluate import evaluation_requests
from jepaflow.tasks.evaluation.site import evaluate_site
from jepaflow.tasks.faults.diagnosis import diagnose_run
from jepaflow.tasks.federation.attempts import site_request
from jepaflow.tasks.federation.findings import SiteTraces
from jepaflow.tasks.federation.planning import plan_run
from jepaflow.tasks.federation.rounds import close_round, open_journal
from jepaflow.tasks.federation.screening.screen import screen
from jepaflow.tasks.federation.site import train_locally
from jepaflow.tasks.federation.update import Claim, pack
from jepaflow.tasks.remote.transport import SiteFolder, shared_store
from jepaflow.tasks.run.description import Run, load_run, save_run
from jepaflow.tasks.run.journal import SiteReply, read_journal
from jepaflow.tasks.sharding.store import Store

# Images of 32 pixels keep ViT-L's one step short. Its weights are the same at 224, but for the positions.
VIT_L = {"encoder": "vit", "width": 1024, "depth": 24, "heads": 16, "patch": 16, "pooling": "mean"}
ONE_STEP = {"steps": 1, "batch_size": 4}
MODELS = {
    "convnet": {"train": {"steps": 30}},
    "vit-l": {"model": VIT_L, "train": ONE_STEP},
    "vit-l-quarter": {"model": VIT_L | {"depth": 6}, "train": ONE_STEP},
}
SETTINGS = {"data.source": "digits", "data.image_size": 32, "federation.rounds": 1, "train.threads": 1}
LOOKS = 50


def cpu_seconds(work: Callable[[], object], repeats: int = 1) -> float:
    began = time.process_time()
    for _ in range(repeats):
        work()
    return (time.process_time() - began) / repeats


def new_folder(run: Run) -> RunFolder:
    folder = Workspace.current().run_folder(uuid.uuid4().hex)
    save_run(folder, run)
    return folder


def train_one_site(folder: RunFolder) -> str:
    run = load_run(folder)
    result = train_locally(run, site_request(folder, read_journal(folder), 0), lambda: None)
    assert not result.recorded.error, result.recorded.error
    result.recorded.trace.save(folder.path / "trace.json")
    return Store(str(folder.store)).put(pack(result.update, {}, run.config.federation)[0], run.config.sharding)


def sums_bytes(folder: RunFolder, *, recover: bool) -> int:
    run, scratch = load_run(folder), str(folder.scratch)
    candidate = candidate_of(folder, run, read_journal(folder)[0])
    (request,) = evaluation_requests(candidate, run.data, 100, 1, scratch, recover=recover)
    return Store(scratch).manifest(evaluate_site(request, lambda: None).ref).stored_bytes


def transport(url: str, folder: RunFolder, update: str, repeats: int) -> None:
    store, weights, name = Store(str(folder.store)), read_journal(folder)[0].result, uuid.uuid4().hex
    shelf, site_folder, received = shared_store(url, name), SiteFolder(url, name), Store(str(folder.path / "received"))
    response = (folder.path / "trace.json").read_bytes()

    def exchange() -> None:
        site_folder.write("orders/0", bytes(3000))
        site_folder.read("answers/0")
        site_folder.fetch("0", update, received, sys.maxsize)
        site_folder.remove(["orders/0"])

    try:
        site_folder.send("0", store, update, bundle=True)
        site_folder.write("answers/0", response)
        down, up = (store.manifest(ref).stored_bytes / 1e6 for ref in (weights, update))
        print(f"A site and round: {down:,.2f} MB down, {up:,.2f} MB up, and a trace of {len(response) / 1e3:,.0f} kB")
        print(f"Putting the weights out: {cpu_seconds(lambda: store.copy(weights, shelf), repeats):.3f} s a round")
        print(f"Ordering and fetching an update: {cpu_seconds(exchange, repeats):.3f} s a site")
        print(f"Looking for an answer: {cpu_seconds(lambda: site_folder.read('answers/1'), LOOKS):.4f} s", flush=True)
    finally:
        for each in (shelf, Store(site_folder.url), received):
            each.clear()


def round_of(sites: int, first: RunFolder, update: str) -> None:
    alone, source = load_run(first), Store(str(first.store))
    members = tuple(alone.data.sites[0].model_copy(update={"name": f"site-{site}"}) for site in range(sites))
    data = alone.data.model_copy(update={"sites": members, "reference": None, "readable": False})
    folder = new_folder(run := alone.model_copy(update={"data": data, "active": tuple(range(sites))}))
    history, store, replies = [open_journal(folder, run)], Store(str(folder.store)), []
    for site, member in enumerate(members):
        sent = source.get(update).tensors
        for name in (name for name in sent if name.startswith("delta.")):
            sent[name] *= 1 + 0.1 * site / sites
        claim = Claim(run=folder.id, site=site, round=1, attempt=1, base=history[0].result, samples=member.train.count)
        replies.append(SiteReply(site=site, attempt=1, update=store.put(sent, run.config.sharding, claim.metadata())))
        folder.trace(site, 1).parent.mkdir(parents=True)
        folder.trace(site, 1).hardlink_to(first.path / "trace.json")
    del sent
    began = time.process_time()
    entries = screen(folder, run, history, replies)
    screened = time.process_time()
    diagnose_run(SiteTraces(folder, [member.name for member in members]).through(1), run.config)
    diagnosed = time.process_time()
    record = close_round(folder, run, entries, [], time.time())
    assert record.outcome == "applied" and all(entry.accepted for entry in entries), entries[0].rejection
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(
        f"{sites} sites: screening {screened - began:.2f} s, traces {diagnosed - screened:.2f} s, aggregating "
        f"{time.process_time() - diagnosed:.2f} s; peak {peak:.1f} GB",
        flush=True,
    )
    store.clear()


def main(url: str, model: str, *counts: str) -> None:
    torch.set_num_threads(1)
    with empty_workspace():
        config = load_config({"extends": "images"} | MODELS[model], SETTINGS)
        folder = new_folder(run := plan_run(config, prepare_data(config, Workspace.current().cache)))
        open_journal(folder, run)
        print(f"{model}: {run.parameters:,} parameters", flush=True)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as site:
            update = site.submit(train_one_site, folder).result()
        if model == "convnet":  # any wider embedding is folded to the same size
            periodic, last = (sums_bytes(folder, recover=recover) / 1e6 for recover in (False, True))
            print(f"A site's sums: {periodic:.1f} MB for an evaluation, {last:.1f} MB with recoverability")
        transport(url, folder, update, repeats=50 if model == "convnet" else 1)
        for count in counts:
            round_of(int(count), folder, update)


if __name__ == "__main__":
    main(*sys.argv[1:])
