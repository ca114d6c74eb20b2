"""Where a script could quietly differ from Python, it agrees or refuses."""

import abc

import numpy as np
import pytest

from farcall import ExecutionError, InvalidArgument, InvalidExecutable, script
from tests.support.native import assert_native
from tests.support.scripts import agrees, assert_same, run_cell, run_plainly

CELL = """
from collections import defaultdict
from dataclasses import dataclass
TABLES, SIZES = {"a": [1], "b": [2]}, [1, 2]
@dataclass
class Box:
    item: object
    other: object = None
BOX = Box([])
ROWS, ZEROS, COUNTS, GROUPS = [[1], [2]], np.zeros(2), defaultdict(int), defaultdict(list)
def tables():
    return TABLES
def sizes():
    return SIZES
def first():
    return ROWS[0]
def count(key):
    return COUNTS[key]
def start(x):
    return np.ones(2) if x else ZEROS
class Key:
    def __hash__(self):
        return 1
"""


def function_of(text):
    return run_cell(CELL + "def f(x):\n " + text.replace(" | ", "\n "))["f"]


@pytest.mark.parametrize("text", ["shape", "ndim", "T", "real", "size", "sum()", "reshape(1)"])
@pytest.mark.parametrize("value", ["x", "(x + x)", "[x][0]", "{1: x}", "tuple(x)"])
def test_a_list_is_no_tensor_for_a_script_that_could_tell(value, text):
    agrees(function_of(f"try: |  return {value}.{text} | except AttributeError: |  return 0"), [1])


@pytest.mark.parametrize("text", ["shape", "ndim", "T", "size", "sum()", "reshape(-1).mean()"])
@pytest.mark.parametrize("value", [[1, 2], (1, 2), 3.0])
def test_any_other_takes_it_for_one_as_the_release_did(value, text):
    function = function_of(f"return x.{text}")
    np.testing.assert_array_equal(script(function)(value), function(np.asarray(value)))


def test_nor_has_a_number_for_a_script_that_could_tell():
    agrees(function_of("try: |  return len(x).shape | except Exception: |  return None"), [1])


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("[TABLES][0].clear()", "TABLES"),
        ("Box(TABLES).item.clear()", "TABLES"),
        ("b = Box(0) | b.item = TABLES | b.item |= {1: 1}", "TABLES"),
        ("TABLES.get(x).clear()", "TABLES"),
        ("for items in TABLES.values(): |  items[0] = 0", "TABLES"),
        ("(BOX, 1)[len(x) - 1].other = 1", "BOX"),
        ("try: |  [tables()][0].clear() | except Exception: |  pass", "TABLES"),
    ],
)
def test_a_write_to_a_captured_container_that_only_the_run_shows_is_refused(text, name):
    compiled = script(function_of(text))
    with pytest.raises(InvalidArgument, match=f"this changes {name}, which a script captures"):
        compiled("a")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "text",
    [
        "a, b = [], [[0]] | for row in ROWS: |  a.append(row) |  b[0][0] = row[0] | return a, b",
        "a = [TABLES, {}][len(x)] | a[1] = 1 | return a, TABLES",
        "a = start(x) | a += 1 | return a",
        "count(x) | return len(COUNTS), x in COUNTS",
        "a = np.zeros(2) | np.clip(ZEROS, 1, 2, out=(a,)) | return a",
        "a = list(TABLES[x]) | a.append(1) | n = TABLES.get(x)[0] | n += 1 | return a, n",
        "a = {**TABLES} | a[x] = 1 | return a, TABLES",
    ],
)
def test_a_write_that_only_might_have_been_to_one_goes_through(text):
    agrees(function_of(text), "a")


@pytest.mark.parametrize(
    "text",
    [
        "a = sizes() | a[0] += x | return sum(a)",
        "for a in [SIZES]: |  a.append(x) | return sizes()",
        "for row in ROWS.copy(): |  row.append(x) | return first()",
        "first().append(x) | return ROWS",
    ],
)
def test_an_indirect_write_to_a_captured_list_lasts_for_the_call(session, text):
    with pytest.warns(UserWarning, match="this may change (SIZES|ROWS)"):
        compiled = script(function_of(text))
    for call in (compiled, session.load(compiled)) * 2:
        assert call(5) == function_of(text)(5)


def test_two_arguments_that_no_object_joins_are_copied_apart(session):
    def fills(a, b, other):
        a[0] += 1
        return b[0]

    zeros, compiled = np.zeros(1), script(fills)
    for call in (compiled, session.load(compiled)):
        for other in (0, [1], Descent([])):
            assert call(zeros, zeros, other) == call([zeros], [zeros], other) == 0


def test_a_captured_object_in_another_field_keeps_no_loop_from_native_code():
    text = "b = Box(BOX, Box(0, 0)) | for i in range(9): |  b.other.other += i | return b.other"
    assert "op.check_free" not in script(function_of(text)).text()

    def loop(x):
        for i in range(3):
            x[i] = x.T[i] + x.sum() + x.shape[0]
        return x

    assert_native(loop, np.arange(3))


class Descent:
    def __init__(self, weights):
        self.weights = weights

    def step(self):
        for weight in self.weights:
            weight -= 1


def trains(weights, descent, bias, steps):
    for _ in range(steps):
        descent.step()
    return weights[0].sum(), bias, descent.weights is weights


def test_arguments_go_on_sharing_what_they_shared(session):
    weights, remote = [np.ones(2), np.ones(1)], session.load(script(trains))
    for first in (weights, weights[:1], [np.ones(2)]):
        args = first, Descent(weights), weights[1], 2
        agrees(trains, *args)
        assert_same(remote(*args), run_plainly(trains, *args))
    named = {"weights": weights, "descent": Descent(weights), "bias": weights[1], "steps": 1}
    for call in (remote, script(trains)):
        assert_same(call(**named), (np.float64(0), np.zeros(1), True))


def test_equal_defaults_stay_apart(session):
    def fills(a=np.zeros(2), b=np.zeros(2), c=[], d=[]):  # noqa: B006, B008
        a += 1
        c.append(1)
        return a, b, c, d

    assert_same(session.load(script(fills))(), (np.ones(2), np.zeros(2), [1], []))


def test_a_set_of_integers_keeps_its_order(session):
    listed = session.load(script(lambda items: list(items)))
    for grown in (set(range(0, stop, step)) for stop in (20, 50, 99) for step in (3, 5, 7)):
        for items in (grown, grown.copy()):
            assert listed(items) == list(items)


def test_a_class_with_virtual_subclasses_cannot_be_tested_for():
    class Base(abc.ABC): ...  # noqa: B024

    class Middle(Base): ...

    agrees(lambda x: isinstance(x, Base), Middle())
    Middle.register(int)
    with pytest.raises(InvalidExecutable, match="Base, which uses register"):
        script(lambda x: isinstance(x, Base))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("raise OSError(2, 'gone')", "OSError interprets its arguments"),
        ("raise np.exceptions.AxisError(2, 1)", "AxisError interprets its arguments"),
        ("GROUPS[x].append(1)", "this changes GROUPS"),
        ("return {Key(), 1}", "own __hash__"),
        ("k = Key() | return {k: 1}", "own __hash__"),
        ("seen = set() | seen.add((Key(), 1))", "own __hash__"),
        ("costs = {} | costs[Key()] = 1", "own __hash__"),
        ("return np.random.Generator(np.random.MT19937(0))", r"default_rng\(seed\)"),
    ],
)
def test_what_could_not_be_kept_the_same_is_refused_when_compiling(text, reason):
    with pytest.raises(InvalidExecutable, match=reason):
        script(function_of(text))


def test_an_exceptions_other_attributes_are_refused_rather_than_missing():
    text = "try: |  raise OSError('gone') | except OSError as e: |  return getattr(e, 'errno', 1)"
    with pytest.raises(InvalidArgument, match=r"cannot use \.errno"):
        script(function_of(text))(0)


def test_scripts_from_one_factory_keep_their_own_captured_values():
    def make(table):
        def first(x):
            [table, set()][x].add(1)
            return sum(table)

        return script(first)

    one, two = make({1}), make({2})
    assert script(lambda x: (one(x), two(x)))(1) == (1, 2)


def test_a_script_that_yields_checks_its_writes_too():
    run = script(function_of("for i in (1, 0): |  [TABLES, {}][i].clear() |  yield i"))(0)
    assert next(run) == 1
    with pytest.raises(InvalidArgument, match="this changes TABLES"):
        next(run)


def test_a_keyword_is_no_numbered_field_of_a_format():
    with pytest.raises(ExecutionError, match="IndexError"):
        script(function_of("return '{0}'.format(**{'0': x})"))(1)


def test_passed_objects_are_sorted_without_an_annotation():
    cell = run_cell("""
        class Job:
            def __init__(self, due):
                self.due = due
            def __lt__(self, other):
                return self.due < other.due
        def ordered(jobs):
            return sorted(jobs)
        def least(jobs: list[Job]):
            return min(jobs)
    """)
    for name in ("ordered", "least"):
        agrees(cell[name], [cell["Job"](due) for due in (2, 3, 1)])
