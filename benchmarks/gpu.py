"""Check and time a learner's pass on a GPU, on a random model of Qwen3-4B's shape. It needs no download, vLLM or TRL.

    python benchmarks/gpu.py [--dtype bfloat16] [--peak-tflops 989]
    python benchmarks/gpu.py --shape small --device cpu
    python benchmarks/gpu.py --save FOLDER     # only write the model, for versus_trl.py --model FOLDER

It runs the checks of `envhub doctor --test`, and then times a forward and backward pass over token trees against the
same rows, batched flat, with flash attention on transformers' layers. Both sides have one model, LoRA and token budget.
The flat side recomputes each layer in the backward pass. The tree is timed four ways:

    tree_seconds           as beside vLLM: it recomputes what would not fit in the memory that a full pass reserves
    spare_memory_seconds   as with no vLLM: it recomputes what would not fit in the free memory
    recomputed_seconds     it recomputes every layer
    plain_layers_seconds   that, on transformers' layers, which shows what the tree alone gains

It prints JSON, and exits with 1 if a check fails.
"""

import argparse
import json
import math
import statistics
import sys
import time
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from envhub_trainer.config import LossConfig
from envhub_trainer.hardware.devices import SMALLEST_MODEL, free_unused_memory, pick_device, pick_dtype, weight_dtype
from envhub_trainer.hardware.memory import Shape, learner_bytes
from envhub_trainer.learning.batch import inputs
from envhub_trainer.learning.datum import Datum
from envhub_trainer.learning.learner import Learner
from envhub_trainer.model.network import Network
from envhub_trainer.self_test import SMALL, TOKEN_BUDGET, Workload, attention_name, check_precision, random_network
from envhub_trainer.tokens.tree import TokenTree

QWEN3_4B = {
    "vocab_size": 151_936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
# A model, and its workloads with a shared prompt and with nothing shared.
SHAPES = {
    "qwen3-4b": (QWEN3_4B, Workload(4, 8, 170, 160, 16), Workload(4, 1, 0, 1710, 16)),
    "small": (
        SMALL | {"layer_types": ["full_attention"] * 2},
        Workload(2, 4, 20, 20, 4),
        Workload(2, 1, 0, 60, 4),
    ),
}
GOALS = {"shared-prompt": 4, "nothing-shared": 1}
FLAT = "benchmark_flat"


def flat_attention(dtype, module, query, key, value, attention_mask, scaling, **options):
    """Causal attention in the products' type. In mixed precision, transformers' own would run in float32."""
    given = (tensor.to(dtype) for tensor in (query, key, value))
    output = scaled_dot_product_attention(*given, is_causal=True, scale=scaling, enable_gqa=True)
    return output.transpose(1, 2).to(query.dtype), None


def flat_pass(network, calls):
    """Run rows of one length, as many at once as the budget holds, with logits only where there is a loss."""
    rows = torch.tensor([inputs(call) for call in calls], device=network.device)
    replies = torch.tensor([call.sampled for call in calls], device=network.device)
    at_once, total = max(1, TOKEN_BUDGET // rows.shape[1]), 0
    for ids, targets in zip(rows.split(at_once), replies.split(at_once), strict=True):
        logits = network.base(input_ids=ids, logits_to_keep=targets.shape[1], use_cache=False).logits
        loss = cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum") / replies.numel()
        loss.backward()
        total += loss.detach()
    network.model.zero_grad()
    return total.item()


def tree_pass(learner, calls):
    metrics = learner.forward_backward([Datum.of([call], 1.0) for call in calls], LossConfig(loss="cross_entropy"))
    learner.zero_grad()
    return metrics["loss"]


def timed(work, repeats):
    """Return the median seconds after a warm-up, and the result. `work` must wait for the device, as `item` does."""
    result, seconds = work(), []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), result


def measured_peak(device, precision):
    """Return the FLOP/s of large square products."""
    size, count, dtype = (8192, 20, weight_dtype(precision)) if device.type == "cuda" else (512, 2, "float32")
    matrix = torch.randn(size, size, device=device, dtype=getattr(torch, dtype))

    def multiply():
        for _ in range(count):
            product = matrix @ matrix
        return product[0, 0].item()

    return 2 * size**3 * count / timed(multiply, 3)[0]


def useful_flops(config, calls):
    """Count each distinct token's products, forwards and back to the inputs. The LoRA and recomputing do not count."""
    tree = TokenTree()
    for call in calls:
        tree.insert(inputs(call))
    queries, keys = (heads * config.head_dim for heads in (config.num_attention_heads, config.num_key_value_heads))
    weights = config.hidden_size * (2 * queries + 2 * keys + 3 * config.intermediate_size)
    pairs = sum(tree.depths) + len(tree)
    head = config.hidden_size * config.vocab_size * sum(len(call.sampled) for call in calls)
    return config.num_hidden_layers * (4 * weights * len(tree) + 12 * queries * pairs) + 4 * head


def compare(model, calls, repeats, peak):
    """`model` makes a fresh one that runs flat rows."""

    def on_trees(spare_bytes, fuse=True):
        free_unused_memory()
        network = Network(model(), fuse=fuse)
        if spare_bytes is None:
            spare_bytes = estimate(Shape.of(network.base))["activations"]
        network.checkpoint_activations(spare_bytes)
        return network, *timed(partial(tree_pass, Learner(network, TOKEN_BUDGET), calls), repeats)

    spare_memory_seconds, recomputed_seconds = on_trees(math.inf)[1], on_trees(0)[1]
    free_unused_memory()
    if on_gpu := torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    tree_seconds, tree_loss = on_trees(None)[1:]
    most_gib = torch.cuda.max_memory_allocated() / 2**30 if on_gpu else None
    network, plain_layers_seconds, _ = on_trees(0, fuse=False)
    has_flash = attention_name(network) == "flash"
    transformers.AttentionInterface.register(FLAT, partial(flat_attention, network.dtype))
    network.base.set_attn_implementation(FLAT)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if has_flash else nullcontext():
        flat_seconds, flat_loss = timed(partial(flat_pass, network, calls), repeats)
    return {
        "flat_attention": "flash" if has_flash else "torch's choice",
        "flat_tokens": sum(len(inputs(call)) for call in calls),
        "tree_seconds": tree_seconds,
        "flat_seconds": flat_seconds,
        "plain_layers_seconds": plain_layers_seconds,
        "recomputed_seconds": recomputed_seconds,
        "spare_memory_seconds": spare_memory_seconds,
        "speedup": flat_seconds / tree_seconds,
        "share_of_peak": useful_flops(network.config, calls) / tree_seconds / peak,
        "most_gib": most_gib,
        "tree_loss": tree_loss,
        "flat_loss": flat_loss,
    }


def long_sequence(network, tokens):
    """Take a step on one sequence, as beside vLLM, and set its memory against the plan's estimate."""
    shape, [call] = Shape.of(network.base), Workload(1, 1, 0, tokens - 500, 500).calls(network.config.vocab_size)
    network.checkpoint_activations(estimate(shape)["activations"])
    learner = Learner(network, TOKEN_BUDGET)
    free_unused_memory()
    torch.cuda.reset_peak_memory_stats()
    seconds, _ = timed(
        lambda: learner.forward_backward([Datum.of([call], 1.0)], LossConfig()) | learner.optim_step(), 1
    )
    return {
        "step_seconds": seconds,
        "most_gib": torch.cuda.max_memory_allocated() / 2**30,
        "most_held_gib": torch.cuda.max_memory_reserved() / 2**30,
        "estimate_gib": sum(estimate(shape, max(tokens, TOKEN_BUDGET)).values()) / 2**30,
    }


def estimate(shape, tokens=TOKEN_BUDGET):
    return learner_bytes(shape, itemsize=2, rank=16, tokens=tokens, checkpointed=True)


def save(shape, device, folder):
    """Write a random model with SmolLM2's tokenizer. The ids past that one's end decode to nothing."""
    with device:
        config = transformers.AutoConfig.for_model("qwen3", **shape)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMALLEST_MODEL).save_pretrained(folder)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-4b")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", choices=["auto", "float32", "mixed", "float16", "bfloat16"], default="auto")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--peak-tflops", type=float, help="The card's rated peak. By default, it is measured.")
    parser.add_argument("--long", type=int, nargs="+", default=[], metavar="TOKENS", help="Measure such sequences too.")
    parser.add_argument("--save", metavar="FOLDER", help="Only write the random model there.")
    options = parser.parse_args(arguments)
    device = pick_device(options.device)
    if device.type != "cuda" and (options.shape != "small" or options.long):
        parser.error("This shape, like --long, needs a CUDA GPU. Elsewhere, give --shape small.")
    dtype, (shape, *workloads) = pick_dtype(options.dtype, device), SHAPES[options.shape]
    if options.save:
        return save(shape, device, options.save)

    checked = check_precision(device, dtype, shape, workloads[0])
    report = {"device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type}
    report |= {"torch": torch.__version__, "transformers": transformers.__version__, "shape": options.shape}
    report |= asdict(checked)
    if checked.step_seconds is not None and checked.attention != "flat":

        def model():
            return random_network(shape, device, dtype).model

        peak = options.peak_tflops * 1e12 if options.peak_tflops else measured_peak(device, dtype)
        report |= {"peak_tflops": peak / 1e12, "peak_is": "given" if options.peak_tflops else "measured"}
        for (name, goal), workload in zip(GOALS.items(), workloads, strict=True):
            report[name] = compare(model, workload.calls(shape["vocab_size"]), options.repeats, peak) | {"goal": goal}
        for tokens in options.long:
            report[f"{tokens}-tokens"] = long_sequence(Network(model()), tokens)
    print(json.dumps(report, indent=2))
    return 1 if checked.problems else 0


if __name__ == "__main__":
    sys.exit(main())
