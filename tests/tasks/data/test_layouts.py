import functools
import http.server
import io
import json
import tarfile
import threading

import fsspec
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from jepaflow.configs.loading import load_config
from jepaflow.configs.support.errors import InputError
from jepaflow.tasks.data.images.decoding import _tiles
from jepaflow.tasks.data.labels.auto import are_no_classes

ALL = {"holdout": 1e-6}
PETS = ["cat", "dog", "cat", "dog"]


def said(data):
    return "\n".join(data.notes)


def png(pixels):
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "PNG")
    return content.getvalue()


def write_tar(path, members):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return path


@pytest.mark.parametrize("name", ["patient0", "sub-01", "Case 7", "images_001", "10482", "2024-03-01", "0a3f9c21e7"])
def test_numbered_patients_batches_and_dates_are_no_classes(name):
    assert are_no_classes([name])


@pytest.mark.parametrize("name", ["cat", "7", "class_3", "grade2", "T1", "001.Albatross", "0_normal", "face"])
def test_other_folders_may_be_classes(name):
    assert not are_no_classes([name])


def test_tables_that_name_every_file_beat_folders_of_patients(prepare, folder, labels):
    files = [f"{split}/patient{n}/front.png" for n, split in enumerate(["train", "train", "valid", "valid"])]
    root = folder([*files, "train/patient0/side.png"])
    assert "do not look like classes" in said(prepare(root, **ALL))
    for split in ("train", "valid"):
        rows = [f"chest/{name},{pet}\n" for name, pet in zip(files, PETS, strict=True) if name.startswith(split)]
        (root / f"{split}.csv").write_text("".join(["Path,pet\n", *rows]))
    data = prepare(root, **ALL)
    assert labels(data, "pet") == dict(zip(files, PETS, strict=True))
    assert [target.name for target in data.targets] == ["pet"]
    assert "the subfolders (patient0, patient1, patient2 and 1 more) are not used" in said(data)


def test_where_both_could_be_meant_the_folders_are_taken_and_the_table_is_named(prepare, folder, labels):
    root = folder(files := [f"{pet}/{n}.png" for n, pet in enumerate(PETS)])
    (root / "ages.csv").write_text("file,age\n" + "".join(f"{name},{30 + n}\n" for n, name in enumerate(files)))
    data = prepare(root, **ALL)
    assert labels(data) == dict(zip(files, PETS, strict=True))
    assert "ages.csv names the images too, and is not used" in said(data)


@pytest.mark.parametrize(("suffix", "given"), [("csv", False), ("csv", True), ("jsonl", False), ("jsonl", True)])
def test_names_in_metadata_are_relative_to_each_table(prepare, folder, labels, suffix, given):
    wanted = {"train/0.png": "cat", "train/more/0.png": "dog", "test/0.png": "dog", "test/1.png": "owl"}
    root = folder(wanted)
    for split in ("train", "test"):
        rows = [(name.partition("/")[2], pet) for name, pet in wanted.items() if name.startswith(split)]
        lines = [json.dumps({"file_name": name, "label": pet, "objects": {"bbox": [1]}}) for name, pet in rows]
        lines = lines if suffix == "jsonl" else ["file_name,label", *map(",".join, rows)]
        (root / split / f"metadata.{suffix}").write_text("\n".join(lines))
    assert labels(prepare(root, labels=f"{root}/*/metadata.{suffix}" if given else "auto", **ALL)) == wanted


def test_a_line_that_is_no_json_is_named(prepare, folder):
    (table := folder(["a.png"]) / "rows.jsonl").write_text('{"file": "a.png", "label": 1}\n\n[1]\n')
    with pytest.raises(InputError, match="line 3 is not one JSON object"):
        prepare(table.parent, labels=str(table))


@pytest.mark.parametrize(
    ("mask", "pattern"),
    [("a/{}_mask.png", "*_mask.*"), ("a/{}_Mask_1.png", "*_Mask*"), ("masks/{}.png", "masks"), ("a/gt_{}.png", "gt_*")],
)
def test_masks_draw_a_warning_with_the_pattern_that_leaves_them_out(prepare, folder, trained, embedded, mask, pattern):
    root = folder(["a/x.png", "a/y.png", mask.format("x"), mask.format("y")])
    assert f'set data.exclude: ["{pattern}"]' in said(prepare(root, **ALL))
    data = prepare(federation={"sites": {"north": {"source": str(root)}}}, exclude=[pattern], **ALL)
    assert sorted(trained(data)) == embedded(root, data.spec, exclude=[pattern]).names == ["a/x.png", "a/y.png"]
    assert "Warning" not in said(data)
    with pytest.raises(InputError, match="leaves none"):
        prepare(root, exclude=["*.PNG"])


def test_faces_with_and_without_masks_are_classes(prepare, folder):
    assert "Warning" not in said(prepare(folder(["mask/1.png", "mask/2.png", "no_mask/1.png"]), **ALL))


def test_parquet_gives_its_images_class_names_and_groups(prepare, tmp_path, picture, labels, trained):
    (root := tmp_path / "hub").mkdir()
    features = json.dumps({"info": {"features": {"label": {"names": ["cat", "dog"]}}}})
    for shard in range(2):
        images = [{"bytes": png(picture(3 * shard + row)), "path": None} for row in range(3)]
        table = pyarrow.table({"image": images, "label": [1, 0, -1], "patient": ["a", "a", f"b{shard}"]})
        pyarrow.parquet.write_table(table.replace_schema_metadata({"huggingface": features}), root / f"{shard}.parquet")
    data = prepare(root, group="patient", **ALL)
    np.testing.assert_array_equal(np.rint(trained(data)["1.parquet[2]"] * 255), picture(5).transpose(2, 0, 1))
    assert labels(data) == {f"{shard}.parquet[{row}]": ("dog", "cat")[row] for shard in (0, 1) for row in (0, 1)}
    assert data.sites[0].train.groups == 3
    chosen = prepare(root, labels={"path": f"{root}/*.parquet", "columns": ["patient"]}, **ALL)
    assert labels(chosen, "patient")["1.parquet[2]"] == "b1"


@pytest.mark.parametrize("name", ["0.tar", "0.tar.gz"])
def test_webdataset_gives_the_samples_of_the_same_files_in_a_folder(prepare, folder, tmp_path, picture, labels, name):
    members = {"./._0.png": b"clutter"}
    for n, pet in enumerate(PETS):
        members |= {f"./{n}.cls": pet.encode(), f"./{n}.png": png(picture(n)), f"./{n}.seg.png": png(picture(9))}
        members[f"./{n}.json"] = json.dumps({"age": 30.5 + n}).encode()
    data = prepare(write_tar(tmp_path / name, members), **ALL)
    assert labels(data) == {f"{name}/{n}.png": pet for n, pet in enumerate(PETS)}
    assert labels(data, "age")[f"{name}/3.png"] == 33.5
    loose = prepare(folder([f"{n}.png" for n in range(4)]), **ALL)
    assert (data.samples_fingerprint, data.spec) == (loose.samples_fingerprint, loose.spec)


def test_a_plain_tar_has_its_folders_for_classes_and_names_a_damaged_member(prepare, tmp_path, picture, labels):
    members = {f"{pet}/{pet}.{n}.png": png(picture(n)) for n, pet in enumerate(PETS)}
    assert list(labels(prepare(write_tar(tmp_path / "a.tar", members), **ALL)).values()).count("cat") == 2
    with pytest.raises(InputError, match=r"a\.tar: not a readable image \(cat/x\.png: no known image format"):
        prepare(write_tar(tmp_path / "a.tar", members | {"cat/x.png": b"damaged"}))


def test_a_url_is_mirrored_and_followed_as_it_changes(prepare, picture, labels, embedded, tmp_path):
    url, system = f"memory://{tmp_path.name}/pets", fsspec.filesystem("memory")
    for n, pet in enumerate(PETS):
        system.pipe(f"{url}/{pet}/{n}.png", png(picture(n)))
    assert load_config("images", {"data.source": url}).data.source == url
    assert len(labels(prepare(url, **ALL))) == 4
    system.rm(f"{url}/cat/0.png")
    system.pipe({f"{url}/dog/4.png": png(picture(4)), f"{url}.csv": b"file,label\n4.png,owl\n"})
    data = prepare(url, labels=f"{url}.csv", **ALL)
    assert "1 file decoded, 3 reused" in said(data)
    assert labels(data) == {"dog/4.png": "owl"}
    assert embedded(f"{url}/dog/*.png", data.spec).names == ["1.png", "3.png", "4.png"]
    with pytest.raises(InputError, match="absent: cannot be read"):
        prepare(f"{url}/absent")


def test_a_web_servers_folder_and_file_are_read(prepare, folder, trained):
    root = folder(["a/x y.png", "b/z.png"])
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=root)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        try:
            assert sorted(trained(prepare(url, **ALL))) == ["a/x y.png", "b/z.png"]
            assert list(trained(prepare(f"{url}b/z.png", **ALL))) == ["z.png"]
        finally:
            server.shutdown()


@pytest.mark.parametrize("how", ["pad", "crop"])
def test_a_wide_image_is_padded_or_cropped_in_training_and_afterwards(
    prepare, tmp_path, picture, trained, embedded, how
):
    wide = picture(0, (4, 8))
    Image.fromarray(wide).save(path := tmp_path / "a.png")
    data = prepare(path, resize=how, image_size=8 if how == "pad" else 4, **ALL)
    wanted = np.pad(wide, ((2, 2), (0, 0))) if how == "pad" else wide[:, 2:6]
    for x in (trained(data)["a.png"], embedded(path, data.spec).x[0]):
        np.testing.assert_array_equal(np.rint(x[0] * 255), wanted)


@pytest.mark.parametrize("options", [None, {"tile": (16, 32), "compression": "zlib"}, {"rowsperstrip": 7}])
def test_tiles_cover_a_file_share_its_label_and_group_and_skip_glass(
    prepare, tmp_path, picture, trained, labels, embedded, options
):
    slides, suffix = [picture(seed, (40, 50, 3)) for seed in range(2)], "svs" if options else "png"
    slides[0][:20, :20] = 240 + slides[0][:20, :20] % 4
    (root := tmp_path / "slides").mkdir()
    for index, slide in enumerate(slides):
        path = root / f"{index}.{suffix}"
        tifffile.imwrite(path, slide, **options) if options else Image.fromarray(slide).save(path)
    (root / "labels.csv").write_text("slide,label\n0,a\n1,b\n")
    data = prepare(root, tile=20, **ALL)
    corners = [(index, x, y) for index in (0, 1) for y in (0, 20) for x in (0, 20, 30)][1:]
    wanted = {f"{i}.{suffix}[x={x},y={y}]": slides[i][y : y + 20, x : x + 20].transpose(2, 0, 1) for i, x, y in corners}
    np.testing.assert_equal({name: np.rint(x * 255) for name, x in trained(data).items()}, wanted)
    assert labels(data) == {name: "ab"[int(name[0])] for name in wanted}
    assert (data.sites[0].train.groups, data.holdout_rule.key) == (2, "group:file")
    assert embedded(root, data.spec).names == list(wanted)


@given(st.integers(1, 30), st.integers(1, 30), st.integers(1, 12), st.integers(1, 30))
def test_tiles_cover_every_pixel_however_the_rows_arrive(height, width, side, rows):
    image = np.arange(height * width).reshape(height, width, 1)
    tiles = [tile for _, tile in _tiles(np.split(image, range(rows, height, rows)), height, side)]
    assert {tile.shape for tile in tiles} == {(min(side, height), min(side, width), 1)}
    assert len(tiles) == -(-height // side) * -(-width // side)
    assert len(np.unique(tiles)) == image.size
