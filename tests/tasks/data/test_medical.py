import logging
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from jepaflow.configs.support.errors import InputError
from jepaflow.tasks.data.samples import Samples

pydicom, nibabel = pytest.importorskip("pydicom"), pytest.importorskip("nibabel")
SHIPPED = Path(pydicom.__file__).parent / "data/test_files"
STORED = np.random.default_rng(0).integers(0, 2048, (5, 6, 8), dtype=np.uint16)
CT = {"RescaleSlope": 2, "RescaleIntercept": -1024}
ALL = {"holdout": 1e-6}


def item(**tags):
    dataset = pydicom.Dataset()
    dataset.update(tags)
    return dataset


@pytest.fixture
def dicom(tmp_path):
    def dicom(name, pixels, photometric="MONOCHROME2", edit=lambda dataset: None, **tags):
        dataset = item(SOPClassUID=pydicom.uid.CTImageStorage, SeriesInstanceUID="1.2.3", PatientID="MRN4711")
        dataset.set_pixel_data(pixels, photometric, 12 if pixels.itemsize == 2 else 8)
        dataset.update(tags)
        edit(dataset)
        (path := tmp_path / "scans" / name).parent.mkdir(parents=True, exist_ok=True)
        dataset.save_as(path, enforce_file_format=True)
        return path

    return dicom


@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
def test_a_scan_is_rescaled_and_shown_in_its_first_window(dicom, embedded, function):
    path = dicom("IM0001", STORED[0], **CT, WindowCenter=[40, 9], WindowWidth=[900, 9], VOILUTFunction=function)
    dataset = pydicom.dcmread(path)
    shown = pydicom.pixels.apply_voi_lut(pydicom.pixels.apply_modality_lut(dataset.pixel_array, dataset), dataset)
    np.testing.assert_allclose(embedded(path.parent, size=(6, 8)).x[0, 0], (shown + 1024) / 8190, atol=1e-4)


def test_a_stated_range_is_in_rescaled_units_and_replaces_the_window(dicom, embedded):
    path = dicom("a.dcm", STORED[0], **CT, WindowCenter=40, WindowWidth=400)
    wanted = ((STORED[0] * 2.0 - 1024 + 1000) / 1400).clip(0, 1)
    np.testing.assert_allclose(embedded(path, size=(6, 8), range=[-1000, 400]).x[0, 0], wanted, atol=1e-4)


def test_a_table_of_grey_levels_is_applied(dicom, embedded):
    levels = np.rint(np.sqrt(np.arange(2048) / 2047) * 4095).astype("<u2")
    table = item()
    table.add_new("LUTDescriptor", "US", [2048, 0, 12])
    table.add_new("LUTData", "OW", levels.tobytes())
    path = dicom("a.dcm", STORED[0], VOILUTSequence=[table])
    np.testing.assert_allclose(embedded(path, size=(6, 8)).x[0, 0], levels[STORED[0]] / 4095, atol=1e-4)


@pytest.mark.parametrize("window", [{}, {"WindowCenter": 2048, "WindowWidth": 4096}])
def test_monochrome1_is_inverted(dicom, embedded, window):
    path = dicom("a.dcm", 4095 - STORED[0], "MONOCHROME1", **window)
    np.testing.assert_allclose(embedded(path, size=(6, 8)).x[0, 0], STORED[0] / 4095, atol=1e-4)


@pytest.mark.parametrize("form", ["RLE", "bigendian", "implicit", "jp2klossless", "jpeg_ls_lossless", "padded"])
def test_every_transfer_syntax_reads_like_the_plain_one(embedded, form):
    plain, other = (embedded(SHIPPED / name, size=(64, 64)).x for name in ("MR_small.dcm", f"MR_small_{form}.dcm"))
    assert plain.std() > 0.1
    np.testing.assert_array_equal(other, plain)


def test_lossless_jpeg_is_read(dicom, embedded):
    def compress(dataset):
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.JPEGLosslessSV1
        dataset.PixelData = pydicom.encaps.encapsulate([imagecodecs.ljpeg_encode(STORED[0], bitspersample=12)])

    x = embedded(dicom("a.dcm", STORED[0], edit=compress), size=(6, 8), range=[0, 4095]).x
    np.testing.assert_array_equal(np.rint(x[0, 0] * 4095), STORED[0])


@pytest.mark.parametrize("form", ["rgb_jpeg_gdcm", "rgb_jpeg_dcmtk", "rgb_rle_16bit", "ybr_full_422_uncompressed"])
def test_colour_comes_as_rgb(embedded, form):
    x, plain = (embedded(SHIPPED / f"SC_{it}.dcm", size=(100, 100), channels=3).x for it in (form, "rgb_rle"))
    assert abs(x - plain).mean() < 0.02


@pytest.mark.parametrize("name", ["examples_palette.dcm", "JPGExtended.dcm", "J2K_pixelrep_mismatch.dcm"])
def test_palettes_and_twelve_bit_jpeg_give_a_picture(embedded, name):
    assert embedded(SHIPPED / name, size=(16, 16), channels=3).x.std() > 0.02


def test_a_file_without_a_preamble_or_an_extension_is_found(dicom, embedded):
    dataset = pydicom.dcmread(path := dicom("1.2.840.7", STORED[0]))
    wanted = embedded(path.parent, size=(6, 8)).x
    dataset.preamble, dataset.file_meta = None, pydicom.dataset.FileMetaDataset()
    dataset.save_as(path, implicit_vr=True, little_endian=True)
    np.testing.assert_array_equal(embedded(path.parent, size=(6, 8)).x, wanted)


def test_frames_come_in_spatial_order_each_with_its_own_rescale(dicom, embedded):
    heights = [3, -1, 7, 0, 5]
    frames = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=[0, 0, z])],
            PixelValueTransformationSequence=[item(RescaleSlope=1, RescaleIntercept=100 * z + 100)],
        )
        for z in heights
    ]
    shared = [item(PlaneOrientationSequence=[item(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])])]
    path = dicom("a.dcm", STORED, PerFrameFunctionalGroupsSequence=frames, SharedFunctionalGroupsSequence=shared)
    found = embedded(path, size=(6, 8), range=[0, 4000])
    wanted = (STORED + 100 * np.array(heights)[:, None, None] + 100)[np.argsort(heights)]
    np.testing.assert_array_equal(np.rint(found.x[:, 0] * 4000), wanted)
    assert (found.names[-1], set(found.wholes)) == ("a.dcm[4]", {"a.dcm"})


def test_a_series_comes_in_spatial_order_and_is_one_whole(dicom, embedded):
    for name, series, z in [("x/a", 1, 9), ("x/b", 2, 1), ("x/c", 1, -4), ("y/a", 3, 10), ("y/b", 3, 2), ("y/c", 3, 3)]:
        where = {"ImagePositionPatient": [0, 0, z], "ImageOrientationPatient": [-1, 0, 0, 0, 1, 0]}
        path = dicom(name, STORED[0], SeriesInstanceUID=f"1.{series}", **where)
    found = embedded(path.parents[1], size=(6, 8))
    assert found.names == ["x/c", "x/a", "x/b", "y/b", "y/c", "y/a"]
    assert found.wholes == ["x/a", "x/a", "x/b", "y", "y", "y"]


@pytest.fixture
def patients(dicom):
    random = np.random.default_rng(1)
    for patient in range(6):
        for index in range(3):
            tags = {
                "PatientID": f"MRN47{patient}",
                "PatientName": "Doe^Jane",
                "SeriesInstanceUID": f"1.99887.{patient}",
            }
            path = dicom(f"f{patient}/s/{index}", random.integers(0, 4096, (6, 8), dtype=np.uint16), **tags)
    return path.parents[2]


def test_the_patient_is_the_group_and_a_table_may_name_folders(prepare, patients, names, labels):
    data = prepare(patients, holdout=0.5)
    sides = [{name[:2] for name in names(part)} for part in (data.sites[0].train, data.sites[0].holdout)]
    assert all(sides) and not sides[0] & sides[1]
    assert (data.holdout_rule.key, data.targets) == ("group:patient", ())
    (patients / "outcomes.csv").write_text("case,finding\n" + "".join(f"f{n},{'ab'[n % 2]}\n" for n in range(6)))
    wanted = {f"f{n}/s/{index}": "ab"[n % 2] for n in range(6) for index in range(3)}
    assert labels(prepare(patients), "finding") == wanted


def test_anonymised_patients_are_told_apart_by_their_study(prepare, dicom):
    for index, image in enumerate(STORED):
        path = dicom(f"{index}.dcm", image, PatientID="Anonymous", StudyInstanceUID=f"1.{index // 2}")
    assert len(set(Samples(prepare(path.parent, **ALL).sites[0].train).groups)) == 3


def test_no_identifier_reaches_the_cache_a_note_a_log_or_an_error(prepare, patients, tmp_path, caplog, recwarn):
    caplog.set_level(logging.WARNING)
    content = (patients / "f0/s/0").read_bytes()
    (patients / "f0/s/0").write_bytes(content.replace(b"1.99887.0", b"1.99887.X"))
    (patients / "cut.dcm").write_bytes(content[: content.index(b"MRN47") + 5])
    (patients / "bad.dcm").write_bytes(content.replace(b"LO\x06\x00MRN", b"UL\x06\x00MRN"))
    with pytest.raises(InputError, match=r"(?s)bad\.dcm.*cut\.dcm") as caught:
        prepare(patients)
    said = [str(caught.value), prepare(patients, on_unreadable="skip", **ALL).model_dump_json(), caplog.text]
    said += [str(warning.message) for warning in recwarn]
    for path in (tmp_path / "cache").rglob("*"):
        said += [str(path), path.read_text("latin-1") if path.is_file() else ""]
    assert not [word for word in ("MRN47", "mrn47", "Doe^", "1.99887") if word in "".join(said)]


def test_reports_and_contours_beside_scans_are_skipped_by_name(prepare, patients):
    for name in ("reportsi.dcm", "rtstruct.dcm", "liver_1frame.dcm", "dicomdirtests/DICOMDIR"):
        (patients / Path(name).name).write_bytes((SHIPPED / name).read_bytes())
    data = prepare(patients, **ALL)
    assert data.sites[0].train.count == 18
    assert any(note.startswith("Skipped 3 files: liver_1frame.dcm (it holds no scan)") for note in data.notes)


def test_without_the_extra_all_files_get_one_message(prepare, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "nibabel", None)
    for index in range(1000):
        (tmp_path / f"{index}.nii").touch()
    with pytest.raises(InputError, match=r"1,000 files fail alike .*jepaflow\[medical\]") as caught:
        prepare(tmp_path)
    assert len(str(caught.value).splitlines()) == 2


def volume(path, slices, codes="LPS", spacing=(1, 1, 1)):
    """`slices` are [z, y, x], as an axial DICOM series has them."""
    image, turns = nibabel.Nifti1Image(slices.T, np.diag([*np.multiply(spacing, (-1, -1, 1)), 1])), nibabel.orientations
    image.as_reoriented(turns.ornt_transform(turns.axcodes2ornt("LPS"), turns.axcodes2ornt(codes))).to_filename(path)
    return path


@pytest.mark.parametrize("codes", ["LPS", "RAS", "LAI", "PIR", "SLA"])
def test_a_volume_in_any_orientation_gives_the_slices_of_its_dicom_series(tmp_path, embedded, codes):
    found = embedded(volume(tmp_path / "a.nii.gz", STORED, codes), size=(6, 8), range=[0, 4095])
    np.testing.assert_array_equal(np.rint(found.x[:, 0] * 4095), STORED)
    assert (found.names[0], set(found.wholes)) == ("a.nii.gz[0]", {"a.nii.gz"})


def test_thick_slices_are_kept_as_they_were_scanned_with_the_head_up(tmp_path, embedded):
    found = embedded(volume(tmp_path / "a.nii", STORED, "RAS", (1, 5, 1)), size=(5, 8), range=[0, 4095])
    np.testing.assert_array_equal(np.rint(found.x[:, 0] * 4095), STORED.swapaxes(0, 1)[:, ::-1])


def test_a_scaled_time_series_gives_each_volume_in_turn(tmp_path, embedded):
    image = nibabel.Nifti1Image(np.stack([STORED.T, STORED.T // 2], -1), np.diag([-1, -1, 1, 1]))
    image.header.set_slope_inter(2, -1000)
    image.to_filename(tmp_path / "a.nii.gz")
    x = embedded(tmp_path / "a.nii.gz", size=(6, 8), range=[-1000, 3096]).x[:, 0]
    np.testing.assert_array_equal(np.rint(x * 2048), np.concatenate([STORED, STORED // 2]))


def test_a_volume_is_one_group_and_its_row_labels_every_slice(prepare, tmp_path, labels):
    (root := tmp_path / "volumes").mkdir()
    for index in range(3):
        volume(root / f"{index}.nii.gz", STORED.astype(np.int16) - 1000 + index)
    volume(root / "1_seg.nii.gz", (STORED > 1000).astype(np.uint8))
    (root / "labels.csv").write_text("id,label\n0,a\n1,b\n2,a\n")
    assert any('data.exclude: ["*_seg.*"]' in note for note in prepare(root, **ALL).notes)
    data = prepare(root, exclude="*_seg.*", **ALL)
    assert labels(data) == {f"{index}.nii.gz[{z}]": "aba"[index] for index in range(3) for z in range(5)}
    assert data.sites[0].train.groups == 3


def test_heic_is_read_upright_under_any_extension(tmp_path, embedded):
    pytest.importorskip("pillow_heif").register_heif_opener()
    ramp = np.broadcast_to(np.linspace(0, 255, 32).astype(np.uint8)[:, None, None], (32, 16, 3))
    exif = Image.Exif()
    exif[0x0112] = 6
    for name in ("a.HEIC", "b.jpg"):
        Image.fromarray(np.rot90(ramp)).save(tmp_path / name, "HEIF", exif=exif.tobytes(), quality=95)
    np.testing.assert_allclose(embedded(tmp_path, size=(32, 16)).x[:, 0], [ramp[..., 0] / 255] * 2, atol=0.03)
