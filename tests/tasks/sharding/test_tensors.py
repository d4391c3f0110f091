import hashlib

import torch

from jepaflow.tasks.sharding.tensors import weights_hash


def test_the_hash_is_of_a_sorted_listing_and_then_the_bytes():
    tensors = {"b": torch.tensor(258, dtype=torch.int16), "a": torch.tensor([[1, 2], [3, 4]], dtype=torch.uint8).T}
    assert weights_hash(tensors) == hashlib.sha256(b'[["a","U8",[2,2]],["b","I16",[]]]\1\3\2\4\2\1').hexdigest()


def test_name_dtype_shape_and_every_bit_count():
    zeros = torch.zeros(2, 3)
    variants = [{"a": zeros}, {"b": zeros}, {"a": zeros.int()}, {"a": zeros.reshape(3, 2)}, {"a": -zeros}]
    assert len({weights_hash(tensors) for tensors in variants}) == len(variants)
