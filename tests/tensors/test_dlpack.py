"""Exports keep to the DLPack specification."""

import ctypes

import numpy as np
import pytest

import budwood as bw

IS_COPIED = 2


def flags(capsule):
    """In a DLManagedTensorVersioned, they follow the version and two pointers."""
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    return ctypes.c_uint64.from_address(address + 24).value


@pytest.mark.parametrize(("copy", "expected"), [(None, 0), (False, 0), (True, IS_COPIED)])
def test_a_copy_is_flagged(copy, expected):
    x = bw.ones(3)
    assert flags(x.__dlpack__(max_version=(1, 0), copy=copy)) == expected
    exported = bw.from_dlpack(x.__dlpack__(max_version=(1, 0), copy=copy))
    assert np.shares_memory(exported.numpy(), x.numpy()) == (not copy)


@pytest.mark.parametrize("stream", [-1, 0, 1])
def test_a_stream_is_refused(stream):
    with pytest.raises(BufferError, match="stream must be None"):
        bw.ones(3).__dlpack__(stream=stream)
