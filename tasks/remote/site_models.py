"""The models that a site was given: `sites/SITE/models/NAME/VERSION/` in its workspace, signed with its key."""

import shutil
from pathlib import Path
from urllib.parse import quote

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from jepaflow.configs.section import Value
from jepaflow.configs.support.errors import InputError, IntegrityError
from jepaflow.configs.support.files import write_atomically
from jepaflow.configs.support.text import listed
from jepaflow.configs.support.workspace import Workspace
from jepaflow.tasks.remote.keys import is_signed, public_text

# The card holds the hashes of the weights and heads, so its signature covers them.
SIGNED, SIGNATURE, CHAMPION = "card.json", "signature.json", "champion"
PURPOSE = b"jepaflow model\n"


class Signature(Value):
    """By the site's `key`. `order` is the request, signed by `coordinator`, that brought the model."""

    format: int = 1
    key: str
    signature: str
    coordinator: str
    order: str


def versions_folder(home: Path, model: str) -> Path:
    """Whatever the coordinator calls a model, this is one folder's name."""
    return home / "models" / quote(model, safe="").replace(".", "%2E")


def sign(folder: Path, key: Ed25519PrivateKey, coordinator: str, order: str) -> None:
    signature = key.sign(PURPOSE + (folder / SIGNED).read_bytes()).hex()
    signed = Signature(key=public_text(key), signature=signature, coordinator=coordinator, order=order)
    write_atomically(folder / SIGNATURE, signed.model_dump_json(indent=1))


def publish(incoming: Path, folder: Path, *, champion: bool) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    incoming.rename(folder)
    if champion:
        write_atomically(folder.with_name(CHAMPION), folder.name)


def check_signature(folder: Path) -> None:
    signed = Signature.read(folder / SIGNATURE) if (folder / SIGNATURE).is_file() else None
    content = PURPOSE + (folder / SIGNED).read_bytes()
    if not (signed and is_signed(content, bytes.fromhex(signed.signature), signed.key)):
        raise IntegrityError(f"{folder}: its {SIGNED} does not match its signature: it was altered.")


def delivered_to_sites(model: str) -> list[Path]:
    homes = sorted(Workspace.current().path.glob("sites/*"))
    return [folder for home in homes if (folder := versions_folder(home, model)).is_dir()]


def delivered_version(uri: str, folders: list[Path], alias: str | None, number: str | None) -> Path:
    if folders[1:]:
        raise InputError(
            f"{uri}: several sites share this workspace. Give a version's folder, in {listed(map(str, folders))}."
        )
    versions = sorted((path.name for path in folders[0].iterdir() if path.name.isdecimal()), key=int)
    if alias == CHAMPION and (folders[0] / CHAMPION).is_file():
        number = (folders[0] / CHAMPION).read_text().strip()
    elif number == "latest" and versions:
        number = versions[-1]
    if number not in versions:
        raise InputError(
            f"{uri}: this site was sent no such {'alias' if alias else 'version'}. Its versions: {listed(versions)}."
        )
    return folders[0] / str(number)
