"""A network that runs another LoRA in place of its own computes what PEFT does with that adapter."""

import pytest
import torch
from peft import PeftModel

import tiny
from envhub.errors import InputError
from envhub_trainer.model.guest_lora import GuestLora
from envhub_trainer.model.precision import make_mixed

IDS = tuple(range(3, 12))


def with_guest(parts, architecture="llama", mixed=False, **options):
    base = tiny.model(architecture, tie_word_embeddings=True)
    if mixed:
        make_mixed(base.bfloat16())
    built = tiny.with_lora(base, 4, 8, 0, **options)
    tiny.perturb(built, 0.05)
    own = built.logprobs(IDS)
    built.use_lora(GuestLora.fresh(built.base, parts, rank=3, alpha=6, seed=0))
    tiny.perturb(built, 0.05)
    return built, own


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    ("parts", "options"),
    [
        (["attention", "mlp", "head"], {}),
        (["attention", "mlp", "head"], {"fuse": False}),
        (["attention", "mlp", "head"], {"tree": False}),
        (["attention", "mlp", "head"], {"mixed": True}),
        (["attention"], {}),
        (["head"], {}),
    ],
)
def test_a_guest_has_pefts_logprobs_and_gradient_and_leaves_the_own_lora_as_it_was(tmp_path, parts, options):
    (built, own), tolerance = with_guest(parts, **options), 0.1 if "mixed" in options else 1e-4
    built.guest.save(tmp_path, "tiny")
    plain = PeftModel.from_pretrained(tiny.model("llama", tie_word_embeddings=True), tmp_path, is_trainable=True)
    expected = plain(input_ids=torch.tensor([IDS[:-1]])).logits[0].log_softmax(-1)[range(8), IDS[1:]]
    assert built.logprobs(IDS) == pytest.approx(expected.tolist(), abs=tolerance)

    output = built.forward([IDS[:-1]], [8])
    output.logits(output.states).log_softmax(-1)[range(8), IDS[1:]].sum().backward()
    expected.sum().backward()
    wanted = {name.replace(".default", ""): one.grad for name, one in plain.named_parameters() if one.requires_grad}
    assert wanted.keys() == built.parameters().keys()
    for name, parameter in built.parameters().items():
        assert (parameter.grad - wanted[name]).norm() < tolerance * wanted[name].norm()

    built.use_lora(None)
    assert built.logprobs(IDS) == own and all(one.grad is None for one in built.parameters().values())


def test_a_guest_on_a_layer_that_the_model_lacks_is_refused():
    weights = {f"base_model.model.elsewhere.lora_{factor}.weight": torch.zeros(2, 2) for factor in "AB"}
    with pytest.raises(InputError, match="LoRA on elsewhere"):
        tiny.network().use_lora(GuestLora(weights, 1, torch.device("cpu")))
