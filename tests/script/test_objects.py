"""Objects, dicts and sets at the edge of a call."""

import copy
import subprocess
import sys
from collections import Counter, defaultdict, deque, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest

import farcall
from farcall import InvalidArgument, InvalidExecutable, script
from farcall_protos.v1.values_pb2 import Values
from farcall_vm.objects.records import Record, new_row, new_type
from farcall_vm.wire.values import decode_values, encode_values
from tests.script.forms import Model, Params, Scale, Shifted, Stack, Vector
from tests.support.scripts import agrees, assert_same, run_cell, run_plainly


class Sampler:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def draw(self):
        return self.rng.random()

    def max(self):
        with open("never") as file:
            return file.read()


@dataclass
class Trainer:
    model: Model
    net: Stack


def trains(trainer, state, **options):
    trainer.model.update(trainer.net(state["x"]), **options)
    state["steps"] += 1
    state["seen"].add(state["steps"])
    state["groups"]["new"].append(1)
    return trainer, state


def test_objects_come_back_as_the_callers_own_and_changed_only_in_the_copy(session):
    trainer = Trainer(Model(np.ones(2)), Stack(Scale(), Shifted()))
    state = {"x": np.ones(2), "steps": 0, "seen": set(), "groups": defaultdict(list)}
    state |= {(1, 2): deque([1], 3), None: Counter("aab")}
    agrees(trains, trainer, state, rate=2)
    found = session.load(script(trains))(trainer, state, rate=2)
    assert_same(found, run_plainly(trains, trainer, state, rate=2))
    assert (trainer.model.count, state["steps"], state["groups"]) == (0, 0, {})


def test_a_namedtuples_fields_are_not_taken_for_a_tensors(session):
    def read(params):
        return params.T, params.size

    assert session.load(script(read))(Params(300.0)) == (300.0, 10)
    agrees(read, np.ones((2, 3)))


def test_a_namedtuple_with_its_own_new_can_be_passed_but_not_made():
    class Span(namedtuple("Span", "start stop")):
        def __new__(cls, start, stop):
            return super().__new__(cls, min(start, stop), max(start, stop))

    agrees(lambda span: (span.stop - span[0], span), Span(3, 1))
    with pytest.raises(InvalidExecutable, match="Span defines __new__"):
        script(lambda: Span(3, 1))


def test_a_batch_is_split_inside_objects():
    def scored(x, scale=2.0):
        return Scale(x, bias=-x), Vector(x * scale, -x)

    rows = np.arange(16.0).reshape(8, 1, 2)
    with farcall.local() as session:
        session.publish("scored", script(scored), max_batch=8, max_delay=60)
        futures = [session.model("scored").submit(x) for x in rows]
        for x, future in zip(rows, futures, strict=True):
            assert_same(future.result(), scored(x))


def test_a_kept_object_is_as_unchangeable_as_any_handle(session):
    make = session.load(script(lambda: Sampler(0))).options(keep=True)
    draw = session.load(script(lambda sampler: (sampler.draw(), sampler)))
    kept, reference = make(), Sampler(0)
    (first, advanced), (again, _) = draw(kept), draw(kept)
    assert first == again == reference.draw()
    assert draw(advanced)[0] == advanced.draw() == reference.draw()
    with pytest.raises(InvalidArgument, match="pass a seed"):
        draw(reference.rng)


def test_a_method_that_is_only_a_guess_is_refused_only_if_it_is_reached():
    largest = script(lambda x: x.max())
    assert largest(np.arange(3)) == 2
    with pytest.raises(InvalidArgument, match="`with` takes only"):
        largest(Sampler(0))
    with pytest.raises(InvalidExecutable, match="`with` takes only"):
        script(lambda: Sampler(0).max())


def test_a_repr_that_nothing_shows_need_not_compile():
    class Noisy:
        def __repr__(self):
            return hex(id(self))

    def counts():
        things, sizes = [], []
        things.append(Noisy())
        sizes.append(len(things))
        return f"{sizes[0]} of {sizes}"

    agrees(counts)
    with pytest.raises(InvalidExecutable, match="cannot call id"):
        script(lambda: str(Noisy()))


def test_what_only_python_could_call_is_never_an_error_to_catch():
    class Key:
        def __hash__(self):
            return 1

        __index__ = __hash__

    def indexes():
        try:
            return [1, 2] * Key()
        except TypeError:
            return None

    def hopeful(function, key):
        try:
            return function(1) if function else {key}
        except TypeError:
            return None

    with pytest.raises(InvalidArgument, match="a Python function cannot be passed"):
        script(hopeful)(np.tanh, None)
    with pytest.raises(InvalidArgument, match="a frozen dataclass as the key"):
        script(hopeful)(None, Key())
    with pytest.raises(InvalidArgument, match="__index__ is needed"):
        script(indexes)()


def test_an_operator_that_was_not_compiled_in_is_never_a_tuples():
    def annotated(a: Vector, b):
        return a + b

    def hopeful(a, b):
        try:
            return a + b
        except Exception:
            return None

    assert script(annotated)(Vector(1, 2), Vector(3, 4)) == Vector(4, 6)
    with pytest.raises(InvalidArgument, match=r"Vector.__add__ is needed.*annotate"):
        script(hopeful)(Vector(1, 2), Vector(3, 4))


def test_an_instance_of_a_redefined_class_does_not_run_the_old_method():
    cell = "class Gain:\n    def of(self, x):\n        return {} * x"
    namespace = run_cell(cell.format(2))
    compiled = script(run_cell("def f(gain):\n    return gain.of(1)", namespace)["f"])
    assert compiled(run_cell(cell.format(2), namespace)["Gain"]()) == 2
    with pytest.raises(InvalidArgument, match="present class"):
        compiled(run_cell(cell.format(3), namespace)["Gain"]())


@pytest.mark.parametrize(
    "cell",
    [
        "class Gain:\n    by = {}\n    def of(self, x):\n        return self.by * x",
        "def make(by):\n    class Gain:\n        def of(self, x):\n            return by * x\n"
        "    return Gain\nGain = make({})",
    ],
)
def test_classes_that_differ_only_in_a_constant_are_told_apart(cell):
    first, second = (run_cell(cell.format(by))["Gain"] for by in (2, 3))
    agrees(lambda: ([g.of(1) for g in (first(), second())], isinstance(first(), second)))


def test_what_a_record_cannot_do_as_python_does_is_refused():
    class Shared:
        def __deepcopy__(self, memo):
            return self

    def compares_methods():
        sampler = Sampler(0)
        return sampler.draw in [sampler.draw]

    with pytest.raises(InvalidArgument, match="__deepcopy__ is needed"):
        script(lambda: copy.deepcopy([Shared()]))()
    with pytest.raises(InvalidArgument, match="cannot compare or hash"):
        script(compares_methods)()


def test_a_script_waits_for_a_class_further_down():
    cell = (
        "@script\ndef f(a):\n    return a.twice()\nclass A:\n    def twice(self):\n        return 2"
    )
    namespace = run_cell(cell)
    assert namespace["f"](namespace["A"]()) == 2


def test_a_class_that_is_more_than_data_is_refused_as_an_argument(session):
    class Meta(type): ...

    class Odd(metaclass=Meta): ...

    with pytest.raises(InvalidArgument, match="Odd has the metaclass Meta"):
        session.load(script(lambda x: x))(Odd())


def test_no_name_that_arrives_is_looked_up():
    kind = new_type("Popen", lineage=["subprocess.Popen"])
    encode_values([Record(kind, {"args": "true"})], message := Values())
    (found,) = decode_values(message, instances=True)
    assert not isinstance(found, subprocess.Popen)
    assert (type(found).__name__, found.args) == ("Popen", "true")
    encode_values([Record(kind, {"__class__": 1})], message := Values())
    with pytest.raises(InvalidArgument, match="cannot be named"):
        decode_values(message, instances=True)
    encode_values([new_row(kind, ())], message := Values())
    with pytest.raises(InvalidArgument, match="does not describe a namedtuple"):
        decode_values(message, instances=True)


@pytest.mark.slow
def test_a_process_without_the_class_gets_its_fields_and_can_pass_them_back(tmp_path):
    script(lambda m=None: (m or Model(np.ones(1))).update(1)).save(path := tmp_path / "m.fcx")
    code = f"import farcall; f = farcall.load({str(path)!r}); m = f(f()); print(m.count, m.w)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "2 [0.]\n", done.stderr
