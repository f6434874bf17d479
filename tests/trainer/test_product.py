import itertools

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import tiny
from envhub_trainer.hardware.devices import cpu_multiplies
from envhub_trainer.model.cpu.attention import Heads, TreeAttention
from envhub_trainer.model.cpu.engine import CpuEngine
from envhub_trainer.model.cpu.product import Matrix
from envhub_trainer.model.layout import Layout
from envhub_trainer.tokens.tree import TokenTree


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_shape_gives_the_exact_product_packed_or_not(dtype):
    torch.manual_seed(0)
    for shape, pack in itertools.product([(5, 7), (301, 227)], (True, False)):
        weight = torch.randint(-1, 2, shape).float()
        matrix = Matrix(torch.ones(shape, dtype=dtype), pack)
        matrix.refill(weight.to(dtype))
        assert matrix.is_packed == (pack and shape[0] > 5 and cpu_multiplies(dtype))
        for rows in (0, 1, 9, 300):
            inputs = torch.randint(-1, 2, (rows, shape[1] + 3)).float()[:, 3:]
            assert torch.equal(matrix(inputs), (inputs @ weight.T).to(dtype)), (shape, rows)


def gradient(network, length):
    network.model.zero_grad()
    output = network.forward([tuple(range(length))], [1])
    output.logits(output.states).logsumexp(-1).sum().backward()
    return torch.cat([value.grad.flatten() for value in network.parameters().values()])


@pytest.mark.parametrize(("mixed", "tolerance"), [(None, 1e-5), (torch.bfloat16, 0.05)])
def test_a_model_with_packed_weights_has_the_plain_ones_gradient(mixed, tolerance):
    fused, plain = tiny.network(mixed=mixed, **tiny.WIDE), tiny.network(tree=False, **tiny.WIDE)
    assert isinstance(fused.engine, CpuEngine)
    for length in (3, 40):
        expected = gradient(plain, length)
        assert (gradient(fused, length) - expected).norm() < tolerance * expected.norm()


@pytest.mark.skipif(not cpu_multiplies(torch.bfloat16), reason="needs oneDNN's bfloat16 products")
def test_in_mixed_one_thread_and_two_give_the_same_bits(threads):
    network, seen = tiny.network(mixed=torch.bfloat16, **tiny.WIDE), []
    for count in (1, 2):
        threads(count)
        seen.append([network.logprobs(range(length)) for length in (2, 6, 7, 11, 40)] + gradient(network, 40).tolist())
        seen[-1] += gradient(network, 200).tolist()  # Its attention goes through oneDNN.
    assert seen[0] == seen[1]


@pytest.mark.skipif(not cpu_multiplies(torch.float32), reason="needs oneDNN")
@pytest.mark.parametrize("window", [None, 50])
def test_attentions_gradient_in_bfloat16_is_autograds_to_within_rounding(window):
    torch.manual_seed(0)
    tree, heads = TokenTree(), Heads(shared=2, group=3, width=8, scale=0.3, window=window)
    branches = [tree.insert([*range(150), *range(start, start + 90)]) for start in (200, 300, 400)]
    visible = torch.zeros(len(tree), len(tree), dtype=torch.bool)
    for path in (branch.path for branch in branches):
        for depth, node in enumerate(path):
            visible[node, path[: depth + 1][-(window or len(path)) :]] = True
    projected, pull = torch.randn(len(tree), 80, requires_grad=True), torch.randn(len(tree), 48)
    queries, keys, values = projected.view(len(tree), 10, 8).transpose(0, 1).split([6, 2, 2])
    mixed = scaled_dot_product_attention(queries, keys, values, visible, scale=0.3, enable_gqa=True)
    (mixed := mixed.transpose(0, 1).flatten(1)).backward(pull)
    for in_bfloat16, least, most in [(False, 0, 1e-5), (True, 1e-4, 0.01)]:
        attention = TreeAttention(Layout(tree, branches, torch.device("cpu")), in_bfloat16)
        found = attention.backward(heads, projected.detach(), mixed.detach(), pull)
        for part, expected in zip(found.split(16, 1), projected.grad.split(16, 1), strict=True):
            assert least <= (part - expected).norm() / expected.norm() < most
