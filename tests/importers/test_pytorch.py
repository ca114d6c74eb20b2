import numpy as np
import pytest

from farcall_vm.errors import InvalidArgument, InvalidExecutable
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


def test_exports_what_the_module_does_in_eval_mode(capfd):
    module, shift = Network(), torch.ones(16)
    module.layers[0].eval()
    exe = from_torch(module, (torch.randn(2, 32), shift), {"x": {0: "batch"}, "shift": None})
    assert [layer.training for layer in module.layers] == [False, True, True]
    assert capfd.readouterr() == ("", "")
    signature = exe.signatures["main"]
    assert list(map(str, signature.inputs)) == ["x: float32[batch, 32]", "shift: float32[16]"]
    assert signature.outputs[0].name == "hidden"
    for batch in (1, 5):
        x = torch.randn(batch, 32, requires_grad=True)
        for ours, theirs in zip(exe(x, shift), module.eval()(x, shift).values(), strict=True):
            np.testing.assert_allclose(ours, theirs.detach().numpy(), atol=1e-5, strict=True)


def test_every_way_to_give_arguments_makes_the_same_executable():
    module, x = torch.nn.Linear(32, 16), torch.randn(2, 32)
    exes = [from_torch(module, args) for args in (x, (x,), {"input": x})]
    assert len({exe.digest for exe in exes}) == 1
    assert b".py" not in bytes(exes[0].kernels["main"].code.data)
    with pytest.raises(InvalidArgument, match=r"must be float32\[2, 32\]"):
        exes[0](x[:1])


def test_what_cannot_be_exported_is_named():
    with pytest.raises(InvalidExecutable, match=r"cannot export Branching.*data-dependent"):
        from_torch(Branching(), torch.ones(2))
    with pytest.raises(InvalidArgument, match=r"torch\.nn\.Module, not function"):
        from_torch(lambda x: x, torch.ones(2))
