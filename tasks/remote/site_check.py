"""Trying a site's data and its access, without a request."""

import contextlib
import importlib.metadata
import uuid

from jepaflow.configs.section import Value
from jepaflow.configs.site import SiteSettings
from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.retries import Outage
from jepaflow.configs.support.text import printable
from jepaflow.tasks.data.at_site import PrepareRequest, described, prepare_alone
from jepaflow.tasks.data.prepared import Target
from jepaflow.tasks.remote.settings import config_at_site
from jepaflow.tasks.remote.transport import SiteFolder, coordinator_release
from jepaflow.tasks.training.device import choose_device


class SiteCheck(Value):
    """`labels` are as a coordinator would be told them. `notes` stay here."""

    release: str
    samples: int
    held_out: int
    labels: tuple[Target, ...]
    device: str
    notes: tuple[str, ...]
    warnings: tuple[str, ...]


def check_site(site: SiteSettings) -> SiteCheck:
    """The data is cut and split as a run with the default settings would have it."""
    device, warnings, fewest = choose_device(site.train.device), check_access(site), site.limits.fewest_samples
    config = config_at_site({"data.kind": site.data.kind}, site)
    request = PrepareRequest(site=site.name, seed=config.seed, data=config.data, fewest=fewest)
    data = prepare_alone(request)
    told = described(data, request)
    samples, held_out = told.site.train.count, told.site.holdout.count
    if samples < fewest:
        raise InputError(f"data.source: has {samples} samples to train on, under limits.fewest_samples. Add data.")
    if held_out < fewest:
        warnings.append(
            f"Only {held_out} samples are held out at data.holdout {config.data.holdout}: too few for sums."
        )
    ours, theirs = importlib.metadata.version("jepaflow"), coordinator_release(site.store)
    if theirs and theirs != ours:
        warnings.append(
            printable(f"This site runs jepaflow {ours}, and its coordinator {theirs}. Install one release everywhere.")
        )
    return SiteCheck(
        release=ours,
        samples=samples,
        held_out=held_out,
        labels=told.targets,
        device=str(device),
        notes=data.notes,
        warnings=tuple(warnings),
    )


def check_access(site: SiteSettings) -> list[str]:
    """Raises InputError unless the site can do all that it must. Returns a warning if it can do more."""
    site_folder, name = SiteFolder(site.store, site.name, patience=0), f"check-{uuid.uuid4().hex}"
    try:
        site_folder.write(path := f"answers/{name}", b"check")
        if site_folder.read(path) != b"check" or path not in site_folder.paths():
            raise OSError("What was written there cannot be found")
        site_folder.remove([path])
    except OSError as error:
        advice = "AWS_ENDPOINT_URL" if isinstance(error, Outage) else "the URL, the credentials and the bucket's policy"
        raise InputError(
            f"store: {site_folder.url} cannot be used. {str(error).rstrip('.')}. Check {advice}."
        ) from None
    with contextlib.suppress(OSError):
        site_folder.write(f"orders/{name}", b"")
        site_folder.remove([f"orders/{name}"])
        return [
            "This site can write outside its own answers/ folder, and so disturb others. Narrow the bucket's policy."
        ]
    return []
