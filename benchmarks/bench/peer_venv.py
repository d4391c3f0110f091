"""Running the scripts in peer/ with the peers' own Python, which `make bench` installs."""

from pathlib import Path

from commands import Measured, measure_command

BENCHMARKS = Path(__file__).resolve().parents[1]
PYTHON = BENCHMARKS.parent / "build/peer/bin/python"
ENVIRONMENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "PYTHONPATH": str(BENCHMARKS),
    "no_grpc_proxy": "127.0.0.1",
}


def run_peer(script: str, *arguments: object) -> Measured:
    return measure_command([str(PYTHON), str(BENCHMARKS / "peer" / script), *map(str, arguments)], ENVIRONMENT)
