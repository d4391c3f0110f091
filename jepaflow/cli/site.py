"""`jepaflow site`: a site that keeps its data at home, and works for a remote coordinator."""

import contextlib
import os
from pathlib import Path
from typing import Literal

from cyclopts import App

from jepaflow.cli.result import Result
from jepaflow.configs.support.errors import InputError

app = App(name="site", help="Keep one site's data at home, and train on it for a remote coordinator.")

SITE_FILE = Path("site.yaml")
NO_KEY = "Restore it, or correct `private_key` in the site's config."


@app.command(sort_key=0)
def key() -> Result:
    """At the coordinator: print the public key that its sites need. The first call makes it, in the workspace."""
    from jepaflow.tasks.remote.keys import coordinator_key_path, create_key, public_text, read_key

    path = coordinator_key_path()
    with contextlib.suppress(FileExistsError):
        create_key(path)
    public = public_text(read_key(path, ""))
    return Result({"key": public, "private_key": str(path)}, public)


@app.command(sort_key=1)
def init(
    name: str,
    /,
    *,
    data: str,
    store: str,
    coordinator: str,
    kind: Literal["image", "signal"] = "image",
    out: Path = SITE_FILE,
) -> Result:
    """Make the site's key and its config, and print the line that the coordinator needs.

    Args:
        name: The site's name, as the coordinator's config will have it.
        data: The site's images or recordings.
        store: The bucket that it shares with the coordinator, such as s3://bucket/study.
        coordinator: The coordinator's public key, from `jepaflow site key`.
        kind: Images, or recordings of signals.
        out: The config to write; by default site.yaml. The private key goes beside it.
    """
    from jepaflow.configs.paths import BUILT_IN_SOURCES
    from jepaflow.configs.site import site_settings
    from jepaflow.configs.support.files import write_atomically
    from jepaflow.configs.yaml_reader import dump_yaml
    from jepaflow.tasks.remote.keys import create_key, peer_key_text, public_text

    if not out.name or out.suffix == ".key":
        raise InputError(f"--out {out}: must name the config to write, such as site.yaml.")
    key_path = out.with_suffix(".key")
    if taken := next((path for path in (out, key_path) if os.path.lexists(path)), None):
        raise InputError(f"{taken}: exists already, and is left as it is. Choose another --out.")
    source = data if data in BUILT_IN_SOURCES else str(Path(data).expanduser().absolute())
    if data not in BUILT_IN_SOURCES and not Path(source).exists():
        raise InputError(f"--data {data}: there is no such file or folder.")
    tree = {"name": name, "store": store, "coordinator": coordinator.strip(), "private_key": key_path.name}
    settings = site_settings(tree | {"data": {"source": source, "kind": kind}}, out.resolve().parent)
    written = settings.model_dump(mode="json", exclude={} if kind == "signal" else {"data": {"signals"}})
    private = create_key(key_path)
    public, peer_key = public_text(private), peer_key_text(private)
    write_atomically(out, dump_yaml(written | {"private_key": key_path.name}))
    return Result(
        {
            "name": name,
            "key": public,
            "peer_key": peer_key,
            "config": str(out.resolve()),
            "private_key": str(key_path.resolve()),
        },
        f"Wrote {out}, and the private key {key_path}, which stays here. Set labels, group and limits in {out}.\n"
        f"For secure aggregation, send the other sites this line, for their secure.peers:\n\n  {name}: {peer_key}\n\n"
        f"Send the coordinator this line, for its federation.sites:\n\n  {name}: {{key: {public}}}",
    )


@app.command(sort_key=2)
def check(file: Path = SITE_FILE, /) -> Result:
    """Try the site's key, its access to the store and its data, and say what a coordinator would learn of the labels.

    Args:
        file: The site's config; by default site.yaml.
    """
    from jepaflow.configs.site import load_site
    from jepaflow.tasks.remote.keys import peer_key_text, public_text, read_key

    site = load_site(file)
    private = read_key(Path(site.private_key), NO_KEY)
    keys = {"key": public_text(private), "peer_key": peer_key_text(private)}

    from jepaflow.configs.support.text import listed, printable
    from jepaflow.tasks.remote.secure import roster_of
    from jepaflow.tasks.remote.site_check import check_site

    roster = roster_of(site, private)
    found = check_site(site)
    labels = [f"{label.name} ({listed(label.classes, 100) or 'a measurement'})" for label in found.labels]
    lines = [
        *map(printable, found.notes),
        f"Labels that a coordinator is told of: {listed(labels, 100) or 'none'}",
        f"Store: {site.store} can be listed, read and written",
        f"Key: {keys['key']}",
        f"Peer key: {keys['peer_key']}",
        *([f"Roster: {roster.digest[:16]}, which must be the same at every site"] if roster else []),
        *(f"warning: {warning}" for warning in found.warnings),
        f"{site.name} is ready to serve, with jepaflow {found.release} on {found.device}.",
    ]
    return Result({"status": "ready", "name": site.name} | keys | found.model_dump(), "\n".join(lines))


@app.command(sort_key=3)
def serve(file: Path = SITE_FILE, /) -> Result:
    """Answer the coordinator's signed orders, until interrupted. It connects to the store, and to nothing else.

    Args:
        file: The site's config; by default site.yaml.
    """
    from jepaflow.configs.site import load_site
    from jepaflow.flows.runtime.executors.local import LocalExecutor
    from jepaflow.tasks.remote.keys import read_key

    site = load_site(file)
    private = read_key(Path(site.private_key), NO_KEY)
    with contextlib.closing(LocalExecutor()) as workers:
        from jepaflow.tasks.remote.server import Server

        server = Server(site, private, workers)
        with contextlib.suppress(KeyboardInterrupt):
            server.serve()
    data = {"status": "stopped", "name": site.name, "answered": server.answered}
    return Result(data, f"{site.name} has stopped. Orders answered: {server.answered}.")
