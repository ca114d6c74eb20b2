import copy
import random
from collections import UserDict, deque, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

from farcall_vm.errors import ExecutionError, InvalidArgument, InvalidExecutable
from farcall_vm.importers.pytorch import from_torch

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")

pytestmark = pytest.mark.slow  # The exporter takes seconds to import.


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(32, 16), torch.nn.BatchNorm1d(16), torch.nn.Dropout()
        )

    def forward(self, x, shift):
        hidden = self.layers(x) + shift
        return {"hidden": hidden, "shift": hidden.argmax(1)}


class Branching(torch.nn.Module):
    def forward(self, x):
        return x if x.tolist()[0] > 0 else -x


def module_of(forward, **attributes):
    module = type("Made", (torch.nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def names(specs):
    return [spec.name for spec in specs]


def full(value, *shape):
    return torch.full(shape or (2,), float(value))


def test_exports_what_the_module_does_in_eval_mode(capfd):
    module, shift = Network(), torch.ones(16)
    module.layers[0].eval()
    exe = from_torch(module, (torch.randn(2, 32), shift), {"x": {0: "batch"}, "shift": None})
    assert [layer.training for layer in module.layers] == [False, True, True]
    assert capfd.readouterr() == ("", "")
    signature = exe.signatures["main"]
    assert list(map(str, signature.inputs)) == ["x: float32[batch, 32]", "shift: float32[16]"]
    assert names(signature.outputs) == ["hidden", "shift"]
    for batch in (1, 5):
        x = torch.randn(batch, 32, requires_grad=True)
        for ours, theirs in zip(exe(x, shift), module.eval()(x, shift).values(), strict=True):
            np.testing.assert_allclose(ours, theirs.detach().numpy(), atol=1e-5, strict=True)


def test_every_way_to_give_arguments_makes_the_same_executable():
    module, x = torch.nn.Linear(32, 16), torch.randn(2, 32)
    exes = [from_torch(module, args) for args in (x, (x,), UserDict(input=x), x.numpy())]
    assert len({exe.digest for exe in exes}) == 1
    assert b".py" not in bytes(exes[0].kernels["main"].code.data)
    with pytest.raises(InvalidArgument, match=r"must be float32\[2, 32\]"):
        exes[0](x[:1])


def test_what_cannot_be_exported_is_named():
    with pytest.raises(InvalidExecutable, match=r"cannot export Branching.*data-dependent"):
        from_torch(Branching(), torch.ones(2))
    with pytest.raises(InvalidArgument, match=r"torch\.nn\.Module, not function"):
        from_torch(lambda x: x, torch.ones(2))


def test_one_tensor_given_twice_is_two_inputs():
    example = full(3)
    exe = from_torch(module_of(lambda self, a, b: a - 2 * b), (example, example))
    assert exe(full(1), full(10)).tolist() == [-19, -19]


def test_inputs_have_forwards_names_and_order_whatever_the_examples_are():
    def forward(self, X, mask=None, scale=1, sum=None, unused=None, **more):
        return (X - 2 * mask + 3 * sum + 5 * more["extra"]) * scale

    example = {name: full(1, 3) for name in ("extra", "unused", "sum", "mask", "X")}
    shapes = {name: {0: "n"} for name in ("sum", "extra", "X", "mask")}
    exe = from_torch(module_of(forward), example | {"scale": np.int64(2)}, shapes)
    assert str(exe.signatures["main"]).startswith(
        "(X: float32[n], mask: float32[n], sum: float32[n], unused: float32[3], extra: float32[n])"
    )
    assert exe(full(1), full(10), full(100), full(0, 3), extra=full(1000)).tolist() == [10562] * 2


@dataclass(frozen=True)
class Box:
    low: object
    high: object


def test_nested_arguments_are_flattened_in_order():
    def forward(self, box, pair, flag, options):
        return (box.low - 2 * box.high + 3 * pair[0] + 5 * pair[1] + 7 * options["w"]) * flag

    example = Box(full(1), full(2)), [full(3), full(4)], True, {"w": full(5)}
    exe = from_torch(module_of(forward), example)
    assert names(exe.signatures["main"].inputs) == [
        *("box_low", "box_high", "pair_0", "pair_1", "options_w")
    ]
    assert exe(*(full(10**n) for n in range(5)))[0] == 75281


def test_an_integer_that_is_marked_dynamic_is_an_input():
    module = module_of(lambda self, x, k: x * k)
    exe = from_torch(module, (full(1), 3), (None, torch.export.Dim.DYNAMIC))
    assert exe(full(2), k=np.int32(7)).tolist() == [14, 14]


Pair = namedtuple("Pair", ["mul", "add"])
RESULTS = {
    "crossed": (
        lambda x: {"sigmoid": x.tanh(), "tanh": x.sigmoid()},
        {"sigmoid": np.tanh(1), "tanh": 1 / (1 + np.exp(-1))},
    ),
    "none": (lambda x: {"loss": None, "logits": x * 2}, {"logits": 2}),
    "namedtuple": (lambda x: Pair(x + 2, x * 2), {"mul": 3, "add": 2}),
    "nested": (
        lambda x: {"x": x, "box": Box(x, (x * 3, None, x.max(0))), "count": 7},
        {"x": 1, "box.low": 1, "box.high.0": 3, "box.high.2.values": 1}
        | {"box.high.2.indices": 0, "count": 7},
    ),
}


@pytest.mark.parametrize(("function", "expected"), RESULTS.values(), ids=RESULTS)
def test_each_key_or_field_names_its_own_tensor(function, expected):
    exe = from_torch(module_of(lambda self, x: function(x)), full(0, 1))
    results = exe(full(1, 1))
    found = [r.item() for r in (results if isinstance(results, tuple) else [results])]
    assert names(exe.signatures["main"].outputs) == list(expected)
    assert found == pytest.approx(list(expected.values()))


def test_none_keeps_the_place_of_what_follows_it(session):
    exe = from_torch(module_of(lambda self, x: (None, x * 2, None)), full(1))
    loss, doubled = session.load(exe)(full(4))
    assert loss is None and doubled.tolist() == [8, 8]


def add_in_place(self, x):
    self.total += x
    return self.total


def creep(self, x):
    self.total = self.total + 1e-6 * x
    return self.total + x


def count(self, x):
    self.total += 1
    return x * self.total


def warm_up(self, x):
    self.total += 1
    return x if self.total > 5000 else -x


def remember(self, x):
    step, self.total = x - self.total, x
    return step


def switch_late(self, x):
    self.total += 1
    return torch.where(self.total > 1000, x, -x)


@pytest.mark.parametrize(
    ("forward", "make"),
    [
        (add_in_place, lambda: torch.nn.Buffer(full(0))),
        (add_in_place, lambda: full(0)),
        (switch_late, lambda: torch.nn.Buffer(full(0))),
        (creep, lambda: full(0)),
        (remember, lambda: full(0)),
        (count, lambda: 0),
        (warm_up, lambda: 0),
    ],
)
def test_state_between_calls_is_refused_and_left_as_it_was(forward, make):
    module = module_of(forward, total=make())
    with pytest.raises(InvalidExecutable, match=r"changes self\.total when"):
        from_torch(module, full(0))
    assert not np.any(np.asarray(module.total))


def count_in_dict(self, x):
    self.state["calls"][0] += 1
    return x * (self.state["calls"][0] > 100)


def count_in_object(self, x):
    self.state.calls += 1
    return x + 1e-5 * self.state.calls


def smooth(self, x):
    self.state.append(x)
    return sum(self.state) / len(self.state)


@pytest.mark.parametrize(
    ("forward", "state"),
    [
        (count_in_dict, {"calls": [0]}),
        (count_in_object, SimpleNamespace(calls=0)),
        (smooth, deque()),
    ],
)
def test_so_is_state_within_an_attribute(forward, state):
    module = module_of(forward, state=copy.deepcopy(state))
    with pytest.raises(InvalidExecutable, match=r"changes self\.state"):
        from_torch(module, full(1))
    assert module.state == state


def test_state_that_no_result_depends_on_is_no_obstacle():
    def forward(self, x):
        self.calls += 1
        self.last = x.add_(1)
        return x * 2

    module, example = module_of(forward, calls=torch.nn.Buffer(full(0))), full(1)
    assert from_torch(module, example)(full(2)).tolist() == [6, 6]
    assert (module.calls.tolist(), example.tolist()) == ([0, 0], [1, 1])
    assert not hasattr(module, "last")


def test_eval_is_honoured_where_train_is_overridden():
    class Merging(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(full(1, 1000))

        def train(self, mode=True):
            if mode != self.training:
                self.weight.data += -10 if mode else 10
            return super().train(mode)

        def forward(self, x):
            return x * self.weight

    module = torch.nn.Sequential(Merging())
    assert from_torch(module, full(0, 1000))(full(2, 1000))[0] == 22
    assert module[0].training and module[0].weight[0] == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.relu() if torch.compiler.is_exporting() else x,
        lambda x: x + random.random(),
        lambda x: x * 2 if x.shape[0] < 40 else x,
        lambda x: x * 2 if x.shape[0] % 2 else x,
        lambda x: x * 2 if x.shape[0] > 2 else x,
        lambda x: x * 2 if x.shape[0] == 77 else x,
        lambda x: torch.nn.functional.pad(x, (0, 16 - x.shape[0] % 16)) if x.shape[0] % 16 else x,
    ],
    ids=["exporting", "python's random", "large", "even", "small", "one size", "a multiple"],
)
def test_an_export_that_differs_is_refused(function):
    module = module_of(lambda self, x: function(x))
    with pytest.raises(InvalidExecutable, match=r"differs from the module: on inputs of shapes"):
        from_torch(module, full(0, 5), ({0: "n"},))


def test_a_branch_on_an_integer_or_on_two_sizes_is_tried():
    by_integer = module_of(lambda self, x, n: x * n if n > 3 else x)
    with pytest.raises(InvalidExecutable, match=r"on inputs of shapes \[2\], 3,"):
        from_torch(by_integer, (full(1), 5), (None, torch.export.Dim.DYNAMIC))
    by_sizes = module_of(lambda self, a, b: a + b.sum() if a.shape[0] == b.shape[0] else a)
    with pytest.warns(match="axis name"), pytest.raises(InvalidExecutable, match="differs"):
        from_torch(by_sizes, (full(1), full(1)), ({0: "n"}, {0: "m"}))
    assert from_torch(by_sizes, (full(1), full(1)), ({0: "n"},) * 2)(full(1, 3), full(1, 3))[0] == 4


def test_an_axis_that_follows_another_changes_with_it():
    module, n = (
        module_of(lambda self, a, b: a + b[::2] if a.shape[0] % 4 else a),
        torch.export.Dim("n"),
    )
    with pytest.raises(InvalidExecutable, match=r"on inputs of shapes \[4\], \[8\]"):
        from_torch(module, (full(1, 3), full(1, 6)), ({0: n}, {0: 2 * n}))


def test_a_branch_too_far_off_to_try_comes_with_a_warning():
    module = module_of(lambda self, x: x * 2 if x.shape[0] > 4096 else x)
    with pytest.warns(match="may not hold where n is 4097 or more") as caught:
        from_torch(module, full(0, 5), ({0: "n"},))
    assert caught[0].filename == __file__


def test_pytorchs_own_encoder_with_a_padding_mask():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    module = torch.nn.TransformerEncoder(layer, 1).eval()
    example = {"src": torch.randn(1, 3, 8), "src_key_padding_mask": torch.tensor([[0, 0, 1]]) > 0}
    found = from_torch(module, example)(**example)
    np.testing.assert_allclose(found, module(**example).detach(), atol=1e-5)


def test_a_lazy_module_must_have_been_called():
    with pytest.raises(InvalidArgument, match="no weights yet"):
        from_torch(torch.nn.LazyBatchNorm1d(), torch.ones(2, 3))


@pytest.mark.filterwarnings("ignore:`torch.jit.trace")
def test_a_wrapper_is_seen_through_and_torchscript_is_refused():
    layer = torch.nn.Linear(2, 2)
    exe = from_torch(torch.nn.DataParallel(layer), full(1))
    assert names(exe.signatures["main"].inputs) == ["input"]
    with pytest.raises(InvalidArgument, match="TorchScript"):
        from_torch(torch.jit.trace(layer, full(1)), full(1))


def test_the_check_keeps_to_declared_sizes_and_can_be_left_out():
    module = module_of(lambda self, x: x * 2 if x.shape[0] < 40 else x)
    declared = from_torch(module, full(0, 5), ({0: torch.export.Dim("n", max=39)},))
    unchecked = from_torch(module, full(0, 5), ({0: "n"},), check=False)
    assert declared(full(1, 39))[0] == unchecked(full(1, 39))[0] == 2


def test_a_random_module_is_exported_and_the_callers_seed_is_kept():
    module = module_of(lambda self, x: (x + torch.randn_like(x), x.log().squeeze()))
    state = torch.get_rng_state()
    exe = from_torch(module, full(0, 3, 50), ({0: "n"},))
    assert torch.get_rng_state().equal(state)
    assert 0.9 < exe(full(0, 100, 50))[0].std() < 1.1


def test_an_exported_program_keeps_its_own_example_and_axes():
    module, shapes = Network().eval(), {"x": {0: torch.export.Dim("batch")}, "shift": None}
    program = torch.export.export(
        module, (full(0, 2, 32),), {"shift": full(0, 16)}, dynamic_shapes=shapes
    )
    x, shift = torch.randn(5, 32), torch.randn(16)
    hidden, _ = from_torch(program, ())(x, shift=shift)
    np.testing.assert_allclose(hidden, module(x, shift)["hidden"].detach(), atol=1e-5)


def test_an_export_that_only_a_gpu_can_run_comes_with_a_warning():
    with pytest.warns(UserWarning, match="export of Conv1d is unchecked.*Conv"):
        exe = from_torch(torch.nn.Conv1d(1, 1, 2).bfloat16(), full(0, 1, 1, 4).bfloat16())
    assert str(exe.signatures["main"].inputs[0]) == "input: bfloat16[1, 1, 4]"


@pytest.mark.parametrize(
    ("example", "shapes", "message"),
    [
        ((full(1), full(1)), None, r"does not fit Made.forward: too many positional"),
        (full(1), {"y": {0: "n"}}, r"names 'y', which is not among the example's arguments \(x\)"),
        (([object()],), None, "the example's x_0 is a object"),
        (full(1), None, "returns a str as label"),
    ],
)
def test_what_does_not_fit_is_named(example, shapes, message):
    with pytest.raises(InvalidArgument, match=message):
        from_torch(module_of(lambda self, x: {"y": x, "label": "cat"}), example, shapes)


def test_a_scalar_input_takes_no_vector():
    exe = from_torch(module_of(lambda self, x: x.sum()), torch.tensor(1.0))
    assert exe(3) == 3
    with pytest.raises(ExecutionError, match="scalar x"):
        exe(full(1))


def test_an_empty_example_may_have_dynamic_axes():
    module = module_of(lambda self, past, x: torch.cat([past, x], 1))
    exe = from_torch(module, (full(0, 2, 0), full(0, 2, 1)), ({0: "n"}, {0: "n"}))
    assert exe(full(0, 3, 0), full(4, 3, 1)).tolist() == [[4]] * 3


def test_complex_numbers_are_not_passed_off_as_pairs():
    with pytest.raises(InvalidExecutable, match=r"is float32\[4, 2\], not complex64\[4\]"):
        from_torch(module_of(lambda self, x: torch.fft.fft(x)), full(0, 4))
