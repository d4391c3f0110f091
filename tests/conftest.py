import os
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
