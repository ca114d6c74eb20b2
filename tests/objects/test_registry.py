import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from farcall_vm.errors import InvalidArgument, NotFound
from farcall_vm.objects import ADT, Closure, NDArray, Object, ShapeTuple, is_instance, type_key
from farcall_vm.objects.registry import TypeRegistry
from farcall_vm.objects.values import ClosureBase
from farcall_vm.target.target import Target


def test_static_indices_are_tvms():
    known = {
        "runtime.Object": 0,
        "runtime.NDArray": 2,
        "runtime.String": 3,
        "Array": 4,
        "Map": 5,
        "runtime.ShapeTuple": 6,
        "runtime.Closure": 10,
        "runtime.ADT": 11,
    }
    assert {key: Object.type_key_to_index(key) for key in known} == known
    for key in ("vm.Closure", "vm.Storage", "Target"):
        assert Object.type_key_to_index(key) >= 12
        assert Object.type_index_to_key(Object.type_key_to_index(key)) == key


@pytest.mark.parametrize(
    ("value", "key"),
    [
        (np.zeros(2), "runtime.NDArray"),
        (np.float64(1), "runtime.NDArray"),
        (1.0, "runtime.Number"),
        (True, "runtime.Number"),
        (None, "runtime.None"),
        ("text", "runtime.String"),
        ((), "runtime.ADT"),
        (ADT(3), "runtime.ADT"),
        (ShapeTuple((1, 2)), "runtime.ShapeTuple"),
        ([], "Array"),
        ({}, "Map"),
        (Target("llvm"), "Target"),
        (np.random.default_rng(0), "runtime.Object"),
    ],
)
def test_every_register_value_has_a_type(value, key):
    assert type_key(value) == key
    assert is_instance(value, Object)
    assert is_instance(value, NDArray) == (key == "runtime.NDArray")


def test_a_closure_is_an_instance_of_its_parent_type():
    closure = Closure(None, 0, ())
    assert closure.type_key == "vm.Closure"
    assert closure.is_instance(ClosureBase)
    assert not closure.is_instance(ADT)


def test_a_subclass_without_a_key_has_its_parents_type():
    class Pair(ADT):
        pass

    assert Pair(1).type_index == 11


def test_children_fill_the_slots_and_then_overflow():
    types = TypeRegistry()
    base = types.register("base", child_slots=3)
    wide = types.register("wide", "base", child_slots=1)
    too_wide = types.register("too wide", "base", child_slots=1)
    last = types.register("last", "base")
    assert [t.index for t in (base, wide, too_wide, last)] == [12, 13, 16, 15]
    assert all(base.includes(child) for child in (wide, too_wide, last))
    assert types.register("last", "wide", child_slots=9) is last
    with pytest.raises(NotFound, match="14"):
        types.by_index(14)
    with pytest.raises(NotFound, match="nothing"):
        types.register("orphan", "nothing")


def test_forbidding_overflow_is_inherited_and_the_last_slot_counts():
    types = TypeRegistry()
    base = types.register("base", child_slots=1, can_overflow=False)
    assert base.includes(types.register("child", "base"))
    for parent in ("base", "child"):
        with pytest.raises(InvalidArgument, match="forbids overflow"):
            types.register("more", parent)


def test_final_types_and_static_indices():
    types = TypeRegistry()
    first = types.register("first", index=4, child_slots=3, final=True)
    assert not first.includes(types.register("second", index=5))
    with pytest.raises(InvalidArgument, match="final"):
        types.register("child", "first")
    with pytest.raises(InvalidArgument, match="which first has"):
        types.register("clash", index=4)
    with pytest.raises(InvalidArgument, match="above its parent"):
        types.register("early", "second", index=3)


def test_the_key_hash_is_the_same_everywhere():
    # printf abc | sha256sum
    assert TypeRegistry().register("abc").key_hash.to_bytes(8, "little").hex() == "ba7816bf8f01cfea"


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 4)), max_size=25))
def test_includes_agrees_with_pythons_subclassing(requests):
    types = TypeRegistry()
    family = [(types.root, object)]
    for number, (choice, slots) in enumerate(requests):
        parent, parent_class = family[choice % len(family)]
        child = types.register(str(number), parent.key, child_slots=slots)
        assert child.index > parent.index
        family.append((child, type(child.key, (parent_class,), {})))
    for outer, outer_class in family:
        for inner, inner_class in family:
            assert outer.includes(inner) == issubclass(inner_class, outer_class)


@pytest.mark.parametrize("tag", [2**31, "one", 1.5])
def test_an_adt_refuses_a_bad_tag(tag):
    with pytest.raises(InvalidArgument, match="tag"):
        ADT(tag, ())


def test_a_deep_adt_prints_briefly():
    value = ADT(1)
    for _ in range(100_000):
        value = ADT(2, (7, value))
    assert repr(value).startswith("ADT(2, (7, ADT(2, (7, ")
    assert len(repr(value)) < 200
