"""The GPU's attention, with a reference in place of each flash attention kernel."""

import json
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

import flash_reference
from envhub_trainer.model.attention import Unsupported
from envhub_trainer.model.cuda import attention
from envhub_trainer.model.cuda.attention import FLASH, require_flash
from envhub_trainer.model.cuda.spans import plan_calls
from envhub_trainer.model.layout import Layout
from envhub_trainer.model.probe import ANY_LAYER, ProbeMismatch, check_kernel
from envhub_trainer.tokens.tree import TokenTree

CPU = torch.device("cpu")
SEQUENCES = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=9), min_size=1, max_size=10)


@pytest.fixture
def flash():
    with flash_reference.flash_on_cpu() as calls:
        yield calls


def keys_seen(calls, queries, nodes):
    """List the keys that each query meets in all the calls, by flash attention's rules."""
    seen = [[] for _ in range(queries)]
    for call in calls:
        rows = range(queries) if call.queries is None else call.queries.tolist()
        keys = range(nodes) if call.keys is None else call.keys.tolist()
        for own, theirs in zip(pairwise(call.query_starts.tolist()), pairwise(call.key_starts.tolist()), strict=True):
            assert 0 < own[1] - own[0] <= call.most_queries and 0 < theirs[1] - theirs[0] <= call.most_keys
            for later, row in enumerate(reversed(rows[slice(*own)])):
                visible = keys[theirs[0] : theirs[1] - later * call.is_causal]
                seen[row] += visible[-call.window :] if call.window else visible
    return list(map(sorted, seen))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(SEQUENCES, st.integers(0, 9), st.none() | st.integers(1, 10))
def test_each_query_meets_each_ancestor_in_its_window_once_and_no_other_key(sequences, cached, window):
    tree = TokenTree()
    branches = [branch for branch in map(tree.insert, sequences) if branch.fresh]
    layout = Layout(tree, branches[cached % len(branches) :], CPU)
    prefixes = [row[:end] for row in sequences for end in range(1, len(row) + 1)]
    ancestors = {path[-1]: path for path in map(tree.match, prefixes)}
    expected = [ancestors[node][-(window or 99) :] for node in range(layout.start, len(tree))]
    calls = plan_calls(layout.branches, window, CPU)
    assert len(calls) <= 2 and keys_seen(calls, len(expected), len(tree)) == expected


def test_a_step_of_decoding_copies_each_prompts_keys_once_for_all_its_replies():
    tree = TokenTree()
    prompts = [tree.insert([0] * 10 + [task] * 1000).path for task in (1, 2, 3)]
    replies = [tree.insert([token], after=prompt) for prompt in prompts for token in range(50)]
    own, shared = plan_calls(replies, None, CPU)
    assert (own.key_starts[-1], shared.key_starts.tolist()) == (150, [0, 1010, 2020, 3030])


def test_rows_that_share_nothing_take_one_call_and_no_copy():
    tree = TokenTree()
    (call,) = plan_calls([tree.insert([token] * 50) for token in range(4)], None, CPU)
    assert call.queries is None and call.keys is None and call.key_starts.tolist() == [0, 50, 100, 150, 200]


def test_the_reference_is_causal_attention_aligned_at_the_end_when_torchs_own_function_calls_it(flash):
    torch.manual_seed(0)
    inputs = [torch.randn(nodes, 2, 8).half().requires_grad_() for nodes in (3, 7, 7)]
    starts = [torch.tensor([0, nodes], dtype=torch.int32) for nodes in (3, 7)]
    output = varlen_attn(*inputs, *starts, 3, 7, scale=0.3, window_size=(-1, 0))
    by_head = [tensor.float().transpose(0, 1)[None] for tensor in inputs]
    expected = scaled_dot_product_attention(*by_head, causal_lower_right(3, 7), scale=0.3)[0].transpose(0, 1).half()
    results = [(one, *torch.autograd.grad(one.square().sum(), inputs)) for one in (output, expected)]
    torch.testing.assert_close(*results, atol=0.01, rtol=0.01)


@pytest.mark.parametrize("dtype", FLASH)
@pytest.mark.parametrize("changes", [{}, {"key_heads": 4, "scale": 1.0, "width": 256, "value_width": 256}])
def test_outputs_gradients_and_decoding_are_plain_attentions_with_a_window_and_without(flash, dtype, changes):
    check_kernel(FLASH[dtype], ANY_LAYER._replace(**changes), CPU, dtype)
    assert len(flash) == 2 + 2 + 1 + 1  # A pass and a step of decoding, and both again with a window.


def test_float16_keeps_a_gradient_far_below_its_range(flash):
    tree = TokenTree()
    layout = Layout(tree, [tree.insert([0, 0, 0, end, end]) for end in range(3)], CPU)
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, len(tree), 16, requires_grad=True) for heads in (4, 2, 2)]
    output = FLASH[torch.float16].kernel(*inputs, layout, ANY_LAYER._replace(window=None))
    usual, small = (
        torch.cat(torch.autograd.grad(output.sum() * size, inputs, retain_graph=True), dim=1) / size
        for size in (1.0, 1e-12)
    )
    assert usual.norm() > 1 and (small - usual).norm() < 0.01 * usual.norm()


def test_the_probe_catches_a_kernel_whose_window_is_one_too_wide(flash, monkeypatch):
    def options(spans, scale):
        left, right = (spans.window, 0) if spans.window else (-1, -1)
        return {"scale": scale, "window_size_left": left, "window_size_right": right}

    monkeypatch.setattr(attention, "_options", options)
    with pytest.raises(ProbeMismatch, match="outputs differ"):
        check_kernel(FLASH[torch.bfloat16], ANY_LAYER, CPU, torch.bfloat16)


def test_the_probe_catches_a_kernel_that_is_wrong_only_backwards(monkeypatch):
    right = flash_reference._backward

    def wrong(*arguments, **options):
        of_queries, of_keys, of_values = right(*arguments, **options)
        return of_queries, of_keys * 0.9, of_values

    monkeypatch.setattr(flash_reference, "_backward", wrong)
    with flash_reference.flash_on_cpu(), pytest.raises(ProbeMismatch, match="keys' gradients differ"):
        check_kernel(FLASH[torch.bfloat16], ANY_LAYER, CPU, torch.bfloat16)


@pytest.mark.parametrize(
    ("changes", "dtype", "capability", "reason"),
    [
        ({}, torch.float32, (9, 0), "16 bits"),
        ({}, torch.float16, (7, 5), "Ampere"),
        ({"cap": 50.0}, torch.bfloat16, (8, 0), "cap scores"),
        ({"width": 512, "value_width": 512}, torch.bfloat16, (9, 0), "512 and 512"),
        ({"width": 192, "value_width": 128}, torch.bfloat16, (9, 0), "192 and 128"),
    ],
)
def test_what_flash_attention_cannot_run_is_named(changes, dtype, capability, reason, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    with pytest.raises(Unsupported, match=reason):
        require_flash([ANY_LAYER, ANY_LAYER._replace(**changes)], torch.device("cuda"), dtype)


@pytest.mark.slow
class TestOnAStandInGpu:
    """Its model has one layer with a window, which takes one call, and one without, which takes two."""

    @pytest.fixture(scope="class")
    @classmethod
    def report(cls):
        script = Path(flash_reference.__file__).with_name("on_stand_in_gpu.py")
        done = subprocess.run([sys.executable, script], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def test_the_device_refuses_mixed_tensors_and_counts_each_kind_of_wait(self, report):
        assert report["refuses"] and report["known_waits"] == [1] * 5

    def test_the_self_test_passes_on_trees_and_with_flash_attention_in_16_bits(self, report):
        results = report["self_test"]
        assert [problem for result in results.values() for problem in result["problems"]] == []
        assert {dtype: result["attention"] for dtype, result in results.items()} == {
            "float32": "blocks",
            **dict.fromkeys(["mixed", "float16", "bfloat16"], "flash"),
        }
        assert "needs 16 bits" in results["float32"]["notes"][0]

    def test_if_the_kernel_fails_it_says_why_and_trains_in_blocks_without_cudnn(self, report):
        result = report["without_kernel"]
        assert result["attention"] == "blocks" and result["gradient_error"] < 0.05 and not report["cudnn"]
        assert len(result["problems"]) == 1 and "_flash_attention_forward" in result["problems"][0]

    def test_a_pass_keeps_to_its_budget_however_large_the_tree(self, report):
        assert (report["attention"], report["engine"]) == ("flash", "CudaEngine")
        for counts in report["learning"]:
            assert counts["passes"] == 1 and counts["flash"] == [6, 3] and counts["launches"] < 850

    def test_the_host_waits_only_for_a_batchs_final_figures_however_many_passes_it_takes(self, report):
        assert report["in_pieces"]["passes"] == 3
        assert [counts["waits"] for counts in (*report["learning"], report["in_pieces"])] == [4, 4, 4]

    def test_a_step_of_decoding_keeps_to_its_budget_however_many_replies_it_has(self, report):
        for counts in report["decoding"]:
            assert counts["flash"] == [2, 0] and counts["waits"] == 0 and counts["launches"] < 190
