"""A loop of matmuls on tensors that stay on the GPU, through a server and in plain CuPy."""

import sys

import numpy as np

import farcall
from benchmarks.harness import Report, alternate, main
from farcall_vm.target.gpus import import_cupy, list_gpus

SIZE = 2048
STEPS = 100


@farcall.script
def chain(x, w, steps):
    for _ in range(steps):
        x = x @ w
    return x


def run(size: int = SIZE, **timing: float) -> Report:
    gpu, cupy = list_gpus()[0], import_cupy()
    rng = np.random.default_rng(0)
    x = rng.standard_normal((size, size), np.float32)
    w = np.linalg.qr(rng.standard_normal((size, size)))[0].astype(np.float32)  # keeps x's scale

    # Both sides end by reading one element, which waits for the GPU.
    @farcall.script
    def corner(x, w, steps):
        return chain(x, w, steps)[0, 0]

    with farcall.launch(target="cuda") as session:
        vm, handles = session.load(corner), (session.put(x), session.put(w))
        arrays = cupy.asarray(x), cupy.asarray(w)
        contenders = {
            "farcall": lambda: float(vm(*handles, STEPS)),
            "CuPy": lambda: float(chain.__wrapped__(*arrays, STEPS)[0, 0]),
        }
        np.testing.assert_allclose(*(call() for call in contenders.values()), atol=1e-3)
        title = f"{STEPS} matmuls of {size} x {size} float32 on {gpu.get_attr('model')}"
        report = Report(title, alternate(contenders, **timing))
    report.ratio("farcall", "CuPy", at_most=1.1)
    return report


if __name__ == "__main__":
    try:
        main(run)
    except farcall.Unavailable as error:
        sys.exit(f"this benchmark needs a GPU: {error}")
