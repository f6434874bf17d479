"""Each model family trains, on the layers that vLLM can serve."""

import itertools
import re

import pytest
import torch
from safetensors.torch import load_file

import envhub
import families
from envhub_trainer.hardware.devices import pick_device
from envhub_trainer.hardware.memory import Shape
from envhub_trainer.model.loading import load, skeleton, with_adapter
from stored_runs import recorded
from toy_envs import Vowels

CPU = torch.device("cpu")


class Counting(Vowels):
    """Its rewards always differ, even where all that a random model writes is read as reasoning."""

    replies = itertools.count()

    def respond(self, message):
        return envhub.Step(rewards={"count": next(self.replies) % 7 / 7}, done=True)


def adapter(result):
    return load_file(result.adapter / "adapter_model.safetensors")


def layers(weights):
    return {re.sub(r"^.*layers\.\d+\.|\.lora_[AB]\.weight$", "", name) for name in weights}


@pytest.mark.parametrize("dtype", ["float32", pytest.param("mixed", marks=[pytest.mark.slow, pytest.mark.gpu])])
@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_step_moves_every_layer_of_the_language_model_and_no_other(quick, tmp_path, family, dtype, caplog):
    model = families.save(family, tmp_path / "model")
    result = quick(Counting, model=model, steps=1, groups=1, group_size=3, max_tokens=3, eval_tasks=1, dtype=dtype)
    weights = adapter(result)
    assert all(one.abs().max() > 0 for one in weights.values()) and "self_attn.q_proj" in layers(weights)
    assert not [name for name in weights if re.search(r"vision|visual|projector|\.experts|router|\.gate\.", name)]
    assert result.logprob_gap < (1e-3 if dtype == "float32" else 1) and "one reply at a time" not in caplog.text

    saved = with_adapter(load(model, pick_device("auto"), dtype, {})[0], result.adapter)
    tokens = recorded(result.run, 1, "held-out")[1][0].trajectory.calls[0].tokens
    assert len([name for name, _ in saved.model.named_parameters() if "lora_" in name]) == len(weights)
    again = saved.logprobs(tokens.prompt + tokens.sampled)[-len(tokens.sampled) :]
    assert again == pytest.approx(tokens.logprobs, abs=1e-3 if dtype == "float32" else 1)


@pytest.mark.parametrize(("family", "extra"), [("gemma3", "vision_tower"), ("glm4_moe", ".experts.")])
def test_a_run_that_began_with_a_lora_on_all_layers_keeps_it(quick, tmp_path, monkeypatch, family, extra):
    small = {"model": families.save(family, tmp_path / "model"), "groups": 1, "eval_tasks": 1, "max_tokens": 4}
    with monkeypatch.context() as released:
        released.setattr("envhub_trainer.model.loading.default_targets", lambda _: {"target_modules": "all-linear"})
        whole = adapter(quick(steps=2, **small))
        quick(run="old", steps=1, **small)
    assert any(extra in name for name in whole)
    torch.testing.assert_close(adapter(quick(run="old", resume=True, steps=2, **small)), whole)
    torch.testing.assert_close(adapter(quick(**small | {"model": "run:old", "steps": 0})), whole)


def test_packed_weights_load_as_the_numbers_that_they_stand_for(tmp_path):
    model = load(families.save("gpt_oss", tmp_path), CPU, "float32", {})[0]
    experts = model.model.layers[0].mlp.experts.down_proj
    assert experts.dtype == torch.float32 and set((16 * experts.abs()).flatten().tolist()) == {
        0,
        0.5,
        1,
        1.5,
        2,
        3,
        4,
        6,
    }
    with pytest.raises(envhub.InputError, match="stored in mxfp4"):
        load(str(tmp_path), CPU, "float32", {}, quantize=True)
    model = load(families.save("mistral3", tmp_path), CPU, "float32", {})[0]
    assert model.model.language_model.layers[0].mlp.up_proj.weight.std().item() == pytest.approx(0.15, abs=0.02)


@pytest.mark.parametrize(("family", "widths"), [("gemma4", [8, 16, 8, 16]), ("qwen3_5", [8]), ("mistral3", [8, 8])])
def test_the_cache_is_counted_layer_by_layer(tmp_path, family, widths):
    assert Shape.of(skeleton(families.save(family, tmp_path))).cached == 2 * 2 * sum(widths)
