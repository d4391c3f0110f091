import pytest
import yaml

from jepaflow.cli import site
from jepaflow.configs.site import load_site
from jepaflow.configs.support.errors import InputError


@pytest.fixture
def given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return {"data": "digits", "store": f"file://{tmp_path}/bucket", "coordinator": site.key().data["key"]}


def test_a_new_site_is_ready_and_its_private_key_is_its_own(given, tmp_path):
    made = site.init("north", **given).data
    checked = site.check().data
    assert (checked["status"], checked["key"]) == ("ready", made["key"])
    assert checked["samples"] + checked["held_out"] == 1797 and len(checked["labels"][0]["classes"]) == 10
    assert "can write outside" in checked["warnings"][0]
    assert [path for path in (tmp_path / "bucket").rglob("*") if path.is_file()] == []
    assert site.key().data["key"] == given["coordinator"] != made["key"]

    assert (tmp_path / "site.key").stat().st_mode & 0o777 == 0o600
    (tmp_path / "site.key").chmod(0o644)
    with pytest.raises(InputError, match="chmod 600"):
        site.check()


def test_init_replaces_nothing(given, tmp_path):
    site.init("north", **given)
    (tmp_path / "site.yaml").unlink()
    key = (tmp_path / "site.key").read_bytes()
    with pytest.raises(InputError, match=r"site\.key: exists already"):
        site.init("north", **given)
    assert (tmp_path / "site.key").read_bytes() == key


@pytest.mark.parametrize(
    ("name", "changes", "said"),
    [
        ("../north", {}, "letters, digits"),
        ("north", {"coordinator": "ed25519-12"}, "Copy it whole"),
        ("north", {"store": "bucket"}, "is not a URL"),
        ("north", {"data": "absent"}, "--data absent"),
    ],
)
def test_init_writes_nothing_on_bad_input(given, tmp_path, name, changes, said):
    with pytest.raises(InputError, match=said):
        site.init(name, **given | changes)
    assert list(tmp_path.glob("site.*")) == []


def test_paths_are_relative_to_the_file_and_a_mistyped_limit_is_an_error(given, tmp_path):
    path = tmp_path / "wards" / "north.yaml"
    site.init("north", **given, out=path)
    tree = yaml.safe_load(path.read_text()) | {"data": {"source": "scans"}}
    path.write_text(yaml.safe_dump(tree))
    loaded = load_site(path)
    assert (loaded.data.source, loaded.private_key) == (f"{path.parent}/scans", f"{path.parent}/north.key")
    path.write_text(yaml.safe_dump(tree | {"limits": {"fewest_sample": 50}}))
    with pytest.raises(InputError, match=r"Did you mean limits\.fewest_samples"):
        load_site(path)
