import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st

from jepaflow.tasks.remote.keys import public_text
from jepaflow.tasks.remote.protocol import BadSignature, Request, Response, signed, verified

KEY = Ed25519PrivateKey.from_private_bytes(bytes(range(32)))
ANSWER = Response(order="a" * 32, sums="b" * 64)
MESSAGE = signed(ANSWER, KEY)


def test_a_message_has_its_signature_on_the_first_line_and_opens_as_it_was_sealed():
    signature, body = MESSAGE.split(b"\n")
    KEY.public_key().verify(bytes.fromhex(signature.decode()), b"jepaflow answer\n" + body)
    assert verified(MESSAGE, Response, public_text(KEY)) == ANSWER


@given(st.integers(MESSAGE.index(b"\n"), len(MESSAGE) - 1), st.integers(0, 7))
def test_no_bit_of_a_message_can_change(place, bit):
    changed = bytearray(MESSAGE)
    changed[place] ^= 1 << bit
    with pytest.raises(BadSignature):
        verified(bytes(changed), Response, public_text(KEY))


@given(st.binary())
def test_anything_else_is_a_bad_signature(content):
    with pytest.raises(BadSignature):
        verified(content, Response, public_text(KEY))


def test_a_site_cannot_hand_the_coordinator_a_path():
    def answer(path):
        selection = {"path": path, "count": 1, "groups": 1}
        site = {"name": "a"} | dict.fromkeys(("train", "holdout", "labelled"), selection)
        spec = {"kind": "image", "channels": [], "size": [], "mean": [], "std": []}
        rest = {"fingerprint": "", "sums": [], "rule": {"key": "", "share": 0.1}, "targets": []}
        return Response(order="a" * 32, prepared={"site": site, "spec": spec} | rest)

    assert answer("c" * 32).final
    with pytest.raises(ValueError, match="names a path"):
        answer("../run.json")


def test_a_responses_signature_is_no_good_for_a_request():
    with pytest.raises(BadSignature):
        verified(MESSAGE, Request, public_text(KEY))
