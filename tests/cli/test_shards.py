import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from jepaflow.cli import shards
from jepaflow.configs.support.errors import InputError


@pytest.fixture
def model(tmp_path):
    save_file({"a.weight": np.arange(600.0).reshape(20, 30), "b.bias": np.ones(5)}, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def jepaflow_shards(*arguments):
    """The exit status and the JSON of the installed command, which must get by without torch."""
    command = [sys.executable, "-X", "importtime", Path(sys.executable).with_name("jepaflow"), "shards", *arguments]
    done = subprocess.run([*command, "--json"], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "cyclopts" in imported and "torch" not in imported
    return done.returncode, json.loads(done.stdout)


def test_the_commands_report_damage_and_exit_3_only_beyond_parity(tmp_path, model):
    folder = tmp_path / "shards"
    code, made = jepaflow_shards(
        "split", model, folder, "--strategy", "tensor_parallel", "--shards", "3", "--parity", "1"
    )
    assert (code, len(made["files"])) == (0, 4)

    (folder / made["files"][0]).unlink()
    code, joined = jepaflow_shards("join", folder, tmp_path / "joined.safetensors")
    assert (code, joined["status"], joined["damaged"]) == (0, "repairable", made["files"][:1])
    assert (tmp_path / "joined.safetensors").read_bytes() == model.read_bytes()
    assert "data-000.safetensors" in shards.verify(folder).text
    assert shards.repair(folder).data["status"] == "repaired"
    assert shards.verify(folder).data["status"] == "intact"

    for name in made["files"][2:]:
        (folder / name).write_bytes(b"")
    code, verified = jepaflow_shards("verify", folder)
    assert (code, verified["status"], verified["damaged"]) == (3, "unrecoverable", made["files"][2:])


def test_a_lost_manifest_is_a_failed_check(tmp_path, model):
    shards.split(model, tmp_path / "shards")
    (tmp_path / "shards" / "manifest.json").unlink()
    result = shards.verify(tmp_path / "shards")
    assert (result.exit_code, result.data["damaged"]) == (3, ("manifest.json",))


@pytest.mark.parametrize(("flag", "value"), [("shards", 0), ("shards", 201), ("parity", -1), ("parity", 33)])
def test_counts_out_of_range_name_their_flag(tmp_path, model, flag, value):
    with pytest.raises(InputError, match=f"--{flag} {value}"):
        shards.split(model, tmp_path / "shards", **{flag: value})
