"""Comparing nested values, types included."""

import struct

import numpy as np

from farcall_vm.objects import ADT


def assert_same(found, wanted, **tolerance):
    """Equal bit for bit, or with a tolerance, for float tensors, within it."""
    pending = [(found, wanted)]
    while pending:
        found, wanted = pending.pop()
        if isinstance(wanted, np.ndarray | np.generic):
            assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
            if wanted.dtype == object:
                assert found.tolist() == wanted.tolist()
            elif tolerance and wanted.dtype.kind == "f":
                np.testing.assert_allclose(found, wanted, **tolerance)
            else:
                assert found.tobytes() == wanted.tobytes(), f"{found} is not {wanted}"
            continue
        assert type(found) is type(wanted)
        if isinstance(wanted, ADT):
            pending += [(found.tag, wanted.tag), (found.fields, wanted.fields)]
        elif isinstance(wanted, dict):
            pending += zip(found.items(), wanted.items(), strict=True)
        elif isinstance(wanted, tuple | list):
            pending += zip(found, wanted, strict=True)
        elif isinstance(wanted, complex):
            pending += [(found.real, wanted.real), (found.imag, wanted.imag)]
        elif isinstance(wanted, float):
            assert struct.pack("d", found) == struct.pack("d", wanted)
        else:
            assert found == wanted
