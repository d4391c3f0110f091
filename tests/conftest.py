import io
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from jepaflow.configs.support.workspace import turn_telemetry_off

for name in ("MLFLOW_TRACKING_URI", "PREFECT_API_URL", "JEPAFLOW_WORKSPACE", "MLFLOW_S3_ENDPOINT_URL", "AWS_PROFILE"):
    os.environ.pop(name, None)
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
turn_telemetry_off()

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

RELEASE = "471f903"  # 0.1.0
QUIET_CHROMIUM = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--no-proxy-server"),
    *("--disable-3d-apis", "--force-prefers-reduced-motion", "--window-size=1400,900"),  # WebGL without a GPU crawls
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


def present(folder):
    if not folder.is_dir():
        pytest.skip(f"{folder} is absent")
    return folder


@pytest.fixture(scope="session")
def shared_data():
    return present(Path(__file__).resolve().parents[2] / "shared" / "data")


@pytest.fixture(scope="session")
def fashion_mnist():
    return present(Path("/usr/share/datasets/fashion-mnist"))


@pytest.fixture(scope="session")
def tiny_vit(tmp_path_factory):
    """`hf:` and the folder of a very small DINOv2, with random weights."""
    import torch

    transformers, folder = pytest.importorskip("transformers"), tmp_path_factory.mktemp("tiny-vit")
    shape = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.Dinov2Model(transformers.Dinov2Config(**shape, initializer_range=0.1)).save_pretrained(folder)
    sizes = {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}}
    transformers.BitImageProcessorPil(**sizes, image_mean=[0.5] * 3, image_std=[0.25] * 3).save_pretrained(folder)
    return f"hf:{folder}"


@pytest.fixture
def released(tmp_path):
    """The environment of a process that imports release 0.1.0."""
    pytest.importorskip("pyeclib")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=Path(__file__).parent.parent, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy does not have the commit {RELEASE}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(tmp_path, filter="data")
    for package in ("configs", "flows", "models", "tasks"):
        (tmp_path / package).rename(tmp_path / "jepaflow" / package)
    return os.environ | {"PYTHONPATH": str(tmp_path), "JEPAFLOW_WORKSPACE": str(tmp_path / "workspace")}


@pytest.fixture
def chromium(tmp_path):
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("chromium or chromedriver is absent")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in (*QUIET_CHROMIUM, f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        yield browser


@pytest.fixture
def device_waits():
    """Each operation at which the CPU would have had to wait for a GPU."""
    if not (stand_in := sys.modules.get("stand_in")):
        pytest.skip("only the stand-in device counts its waits")
    return stand_in.waits
