import inspect
import math
import re
from pathlib import Path

import numpy as np
import pytest

from farcall_vm.errors import InvalidArgument, NotFound
from farcall_vm.kernels import registry
from farcall_vm.kernels.library import LIBRARY
from farcall_vm.kernels.registry import find_packed, packed, register_func

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


def plain(signature):
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return inspect.Signature(parameters)


def test_names_and_parameter_orders_are_frozen():
    """Saved executables depend on these. Add lines, or parameters at the end, and change none."""
    current = [f"{name}{plain(LIBRARY[name].signature)}" for name in sorted(LIBRARY)]
    assert current == (HERE / "frozen_kernels.txt").read_text().splitlines()


def test_the_manual_lists_every_kernel_that_is_not_named_after_a_function():
    words = set(re.findall(r"\w+(?:\.\w+)*", (HERE.parents[1] / "docs/kernels.md").read_text()))
    ours = [name for name in LIBRARY if not name.startswith(("linalg.", "fft.", "scipy."))]
    words |= {*vars(np), *dir(math), *(f"random.{name}" for name in dir(np.random.Generator))}
    assert [name for name in ours if re.sub(r"^(op|math|numpy)\.", "", name) not in words] == []


def test_elementwise_kernels_are_bare_ufuncs():
    assert find_packed("add", np).fill is np.add


def test_a_registered_function_is_found_and_replaced_only_on_request():
    assert register_func("my.double", lambda x: 2 * x)(4) == 8
    with pytest.raises(InvalidArgument, match="already registered"):
        register_func("my.double", abs)
    with pytest.raises(InvalidArgument, match="built-in kernel; pass override=True"):
        register_func("add", abs)
    register_func("add", abs, override=True)
    assert find_packed("add", np).call is abs


@pytest.mark.parametrize(
    ("name", "function"), [("", abs), ("a b", abs), (3, abs), ("vm.yield", abs), ("f", None)]
)
def test_bad_registrations_are_refused(name, function):
    with pytest.raises(InvalidArgument):
        register_func(name, function, override=True)


def test_packed_looks_its_name_up_when_called():
    later = packed("my.later")
    with pytest.raises(NotFound, match=r"my\.later"):
        later(1)
    register_func("my.later", lambda x: x + 1)
    assert later(1) == 2
    assert packed("top_k")([5, 7, 6], 1, largest=False)[0].tolist() == [5]


def test_mistakes_get_a_hint():
    with pytest.raises(NotFound, match="did you mean 'softmax'"):
        find_packed("softmx", np)
    with pytest.raises(InvalidArgument, match=r"softmax\(a, axis\) cannot take 3"):
        packed("softmax")(1, 2, 3)
