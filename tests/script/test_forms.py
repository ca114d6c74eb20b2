"""Dicts, classes, exceptions and generators give what they give in Python."""

import numpy as np
import pytest

from farcall import script
from farcall_vm.objects.nested import with_instances
from tests.script import more_forms, subclass_forms  # noqa: F401
from tests.script.forms import FORMS
from tests.support.native import compiling_everything, machine_for
from tests.support.scripts import assert_same, run_plainly

ARGUMENTS = np.array([1.0, -2.0, 3.0]), 3


@pytest.mark.slow
@pytest.mark.parametrize("function", FORMS)
def test_a_form_agrees_with_python_here_on_a_server_and_in_native_code(function, server):
    compiled, expected = script(function), run_plainly(function, *ARGUMENTS)
    assert_same(compiled(*ARGUMENTS), expected)
    with server.connect() as session:
        assert_same(session.load(compiled)(*ARGUMENTS), expected)
    with compiling_everything():
        assert_same(with_instances(machine_for(function).invoke("", ARGUMENTS), np.copy), expected)
