import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from jepaflow.models.inputs import InputSpec, Resize
from jepaflow.tasks.data.images.pixels import fitted

GREY = {"kind": "image", "channels": ("grey",), "size": (8, 8), "mean": (0.5,), "std": (0.25,)}
CROP = Resize(keep_aspect=True, crop_pct=0.8, interpolation="bicubic")


def test_a_spec_without_a_resize_has_the_json_of_release_0_1_0():
    released = '{"kind":"image","channels":["grey"],"size":[8,8],"mean":[0.5],"std":[0.25],"bounds":null,"rate":null}'
    assert InputSpec(**GREY).model_dump_json() == released
    assert InputSpec.model_validate_json(InputSpec(**GREY, resize=CROP).model_dump_json()).resize == CROP


@given(st.integers(1, 3000), st.integers(1, 40), st.integers(1, 40), st.floats(0.25, 1), st.booleans(), st.booleans())
def test_any_image_fills_the_square(width, height, side, crop_pct, keep_aspect, round_offset):
    resize = Resize(keep_aspect=keep_aspect, crop_pct=crop_pct, round_offset=round_offset)
    result = resize.apply(Image.new("L", (width, height), 200), side, side)
    assert (result.size, result.getextrema()) == ((side, side), (200, 200))


def test_sixteen_bits_do_not_wrap_round_at_a_sharp_edge():
    edge = np.repeat(np.array([0, 0, 1, 1], np.uint8)[None, :, None], 4, 0)
    deep, shallow = (
        fitted(edge * white, InputSpec(**GREY, resize=CROP)) for white in (np.uint16(65535), np.uint8(255))
    )
    np.testing.assert_allclose(deep / 65535, shallow / 255, atol=0.01)
