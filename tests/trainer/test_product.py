import itertools
import shutil

import pytest
import torch

from envhub_trainer.model.fused import product
from envhub_trainer.model.process import gnu_openmp


@pytest.fixture(params=["compiled", "no gcc", "gcc fails"])
def kernel(request, monkeypatch):
    if request.param != "compiled":
        monkeypatch.setattr(product, "_COMPILE", ("no-such-compiler",) if request.param == "no gcc" else ("false",))
    elif not (shutil.which("gcc") and torch.backends.cpu.get_cpu_capability() == "AVX2" and gnu_openmp()):
        pytest.skip("needs AVX2 and gcc")
    built = product.kernel.__wrapped__()
    assert (built is not None) == (request.param == "compiled")
    monkeypatch.setattr(product, "kernel", lambda: built)
    monkeypatch.setattr(product, "_OUTPUTS_AT_ONCE", 8)


def test_every_shape_gives_the_exact_product_and_writes_nowhere_else(kernel):
    torch.manual_seed(0)
    for rows, outputs, width in itertools.product((0, 1, 8, 9, 16, 17, 41, 160, 161), (1, 5, 6, 13), (1, 7, 32)):
        inputs, weight = torch.randint(-9, 9, (rows, width + 3)).float()[:, 3:], torch.randn(outputs, width).round()
        for residual in (None, torch.randn(rows, outputs + 2).round()[:, 2:]):
            room = torch.full((rows + 2, outputs + 2), 0.5)
            expected = room.clone()
            expected[1:-1, 1:-1] = inputs @ weight.T + (0 if residual is None else residual)
            product.product(inputs, weight, room[1:-1, 1:-1], residual)
            assert torch.equal(room, expected), (rows, outputs, width)


def test_what_the_kernel_cannot_read_goes_to_torch(kernel):
    inputs, weight = torch.arange(12.0).view(3, 4), torch.arange(20.0).view(5, 4)
    for given in (
        (inputs.T.contiguous().T, weight),
        (inputs, weight.T.contiguous().T),
        (inputs.double(), weight.double()),
    ):
        assert torch.equal(product.product(*given, torch.empty(3, 5)), inputs @ weight.T)
    for wrong in ((inputs[:, :3], weight, torch.empty(3, 5)), (inputs, weight, torch.empty(2, 5))):
        with pytest.raises(RuntimeError):
            product.product(*wrong)
