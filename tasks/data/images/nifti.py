"""NIfTI through nibabel: a volume's slices in spatial order, turned as DICOM stores them."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from jepaflow.tasks.data.cache.hashing import key_of
from jepaflow.tasks.data.images.picture import medical_module
from jepaflow.tasks.data.images.pixels import MAX_VALUES, Pictures, fixed_white

THICK = 2.0  # slices this much thicker than their pixels are wide are the ones that were scanned
AXIAL = 2


def read(path: Path) -> Pictures:
    nibabel = medical_module("nibabel", "NIfTI")
    image = nibabel.load(path, mmap=False, keep_file_open=True)
    if not isinstance(image, nibabel.Nifti1Image):
        raise ValueError("it holds no volume")
    stored, turns = image.get_data_dtype(), nibabel.orientations
    fixed_white(stored[0] if stored.names else stored)
    shape = (*image.shape, 1, 1)[:3]
    if not 0 < math.prod(shape) <= MAX_VALUES:
        raise ValueError(f"its volumes are empty, or past the limit of {MAX_VALUES:,} voxels")
    turn = turns.ornt_transform(turns.io_orientation(image.affine), turns.axcodes2ornt("LPS"))
    order = np.argsort(turn[:, 0])
    sizes, spacing = np.array(shape)[order], nibabel.affines.voxel_sizes(image.affine)[order]
    axis = int(
        sizes.argmin()
        if sizes.min() == 1
        else spacing.argmax()
        if spacing.max() >= THICK * np.median(spacing)
        else AXIAL
    )
    plain = bool(stored.names) or (stored == np.uint8 and (image.dataobj.slope, image.dataobj.inter) == (1, 0))
    dtype = np.dtype(np.uint8 if plain else np.float32)

    def volumes() -> Iterator[np.ndarray]:
        for index in np.ndindex(image.shape[:2:-1]):  # in the file's order, which gzip can follow
            voxels = np.asarray(image.dataobj[(..., *index[::-1])]).reshape(shape)
            voxels = structured_to_unstructured(voxels)[..., :3] if stored.names else voxels[..., None]
            slices = np.moveaxis(turns.apply_orientation(voxels, turn), axis, 0).swapaxes(1, 2)
            yield slices if axis == AXIAL else slices[:, ::-1]  # the head is up

    def chunks() -> Iterator[np.ndarray]:
        return (one[None].astype(dtype) for volume in volumes() for one in volume)

    def origin() -> int:
        """Of the voxels, so that a copy in another orientation or type falls on the same side of the split."""
        return key_of(*(key_of(one.astype(np.float32).tobytes()).to_bytes(8, signed=True) for one in next(volumes())))

    width, height = np.delete(sizes, axis).tolist()
    count, channels = int(sizes[axis]) * math.prod(image.shape[3:]), 3 if stored.names else 1
    return Pictures(count, height, width, channels, dtype, 255 if plain else None, chunks, medical=True, origin=origin)
