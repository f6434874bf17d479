"""What the official client trains is what a plain PEFT model would."""

import pytest
import tinker
import torch

import tiny
from serving import in_thread
from tinker_clients import User, datum, gradient_error, lora_of, plain_logprobs, supervised

PROMPT = [11, 12, 13, 14, 15, 16]
REPLIES = [[20, 21, 22, 23], [20, 21, 30], [40, 41, 42, 43, 44, 45, 46, 47, 48]]
CHATS = [supervised(PROMPT + reply, [0.0] * 5 + [0.5 + index] * len(reply)) for index, reply in enumerate(REPLIES)]


def column(example, name):
    return example.loss_fn_inputs[name].to_torch()


def cross_entropy(model, data):
    return -sum((plain_logprobs(model, example) * column(example, "weights")).sum() for example in data)


def episodes(model):
    """As the cookbook pads them, with 0 as every target in the prompt. The ratios run from 0.2 to 5."""
    data = []
    for index, reply in enumerate(REPLIES):
        ids, targets = PROMPT + reply[:-1], [0] * 5 + reply
        now = plain_logprobs(model, datum(ids, target_tokens=targets)).detach()
        sampled = now[5:] + torch.linspace(-1.6, 1.6, len(reply))
        advantages = [0.0] * 5 + [(1.0, 0.5, -0.7)[index]] * len(reply)
        data.append(datum(ids, target_tokens=targets, logprobs=[0.0] * 5 + sampled.tolist(), advantages=advantages))
    return data


def ppo(low, high):
    return lambda new, ratio, advantage: torch.min(ratio * advantage, ratio.clamp(low, high) * advantage)


def cispo(low, high):
    return lambda new, ratio, advantage: ratio.detach().clamp(low, high) * new * advantage


@pytest.mark.parametrize(
    ("name", "config", "objective"),
    [
        ("importance_sampling", None, lambda new, ratio, advantage: ratio * advantage),
        ("ppo", None, ppo(0.8, 1.2)),
        ("cispo", {"clip_low_threshold": 0.5, "clip_high_threshold": 2}, cispo(0.5, 2)),
        pytest.param("ppo", {"clip_high_threshold": 2}, ppo(0.8, 2), marks=pytest.mark.slow),
        pytest.param("cispo", None, cispo(0, 4), marks=pytest.mark.slow),
    ],
)
def test_a_policy_loss_has_the_plain_models_gradient(ann, name, config, objective):
    plain = ann.in_peft(client := ann.trained())
    result, loss = client.forward_backward(data := episodes(plain), name, config).result(), 0
    for example, output in zip(data, result.loss_fn_outputs, strict=True):
        new = plain_logprobs(plain, example)
        torch.testing.assert_close(output["logprobs"].to_torch(), new, atol=1e-4, rtol=0)
        loss -= objective(new, (new - column(example, "logprobs")).exp(), column(example, "advantages")).sum()
    loss.backward()
    assert result.metrics["loss:sum"] == pytest.approx(loss.item(), rel=1e-4)
    assert gradient_error(ann, client, plain) < 1e-4


def test_gradients_add_up_across_calls_while_other_models_take_turns(ann):
    plain, other = ann.in_peft(client := ann.trained(rank=3)), ann.new(rank=16, train_mlp=False)
    for example in CHATS:
        client.forward_backward([example], "cross_entropy").result()
        client.forward(CHATS, "cross_entropy").result()
        other.forward_backward(CHATS, "cross_entropy").result()
    cross_entropy(plain, CHATS).backward()
    assert {len(value) for name, value in lora_of(plain).items() if "lora_A" in name} == {3}
    assert any("lm_head" in name for name in lora_of(plain))
    assert gradient_error(ann, client, plain) < 1e-4


def test_a_shared_prefix_runs_once(ann):
    metrics = ann.new().forward_backward(CHATS[:2], "cross_entropy").result().metrics
    assert (metrics["flat_tokens:sum"], metrics["tree_tokens:sum"]) == (9 + 8, 9)


def test_a_custom_loss_that_couples_sequences_has_the_plain_models_gradient(ann):
    def preference(data, logprobs):
        return -torch.nn.functional.logsigmoid(0.1 * (logprobs[2].sum() - logprobs[0].sum()) + logprobs[1].mean()), {}

    plain = ann.in_peft(client := ann.trained())
    client.forward_backward_custom(CHATS, preference).result()
    preference(CHATS, [plain_logprobs(plain, example) for example in CHATS])[0].backward()
    assert gradient_error(ann, client, plain) < 1e-4


@pytest.mark.slow
def test_a_traced_loss_has_the_plain_models_gradient(ann):
    def squared(logprobs, weights):
        return (weights * logprobs**2).sum(), {}

    plain = ann.in_peft(client := ann.trained())
    handle = ann.service.create_custom_loss(squared, {"logprobs": 1, "weights": 1}).result()
    client.forward_backward_custom(CHATS, handle).result()
    sum(squared(plain_logprobs(plain, example), column(example, "weights"))[0] for example in CHATS).backward()
    assert gradient_error(ann, client, plain) < 1e-4


def test_several_targets_for_each_token_have_the_plain_models_gradient(ann):
    targets, weights = torch.zeros(6, 4, dtype=torch.int64), torch.zeros(6, 4)
    targets[5, :3], weights[5, :3] = torch.tensor([7, 8, 9]), torch.tensor([0.6, 0.3, 0.1])
    data = [datum(PROMPT, target_tokens=targets, weights=weights)]
    assert data[0].loss_fn_inputs["weights"].sparse_crow_indices
    plain = ann.in_peft(client := ann.trained())
    [output] = client.forward_backward(data, "cross_entropy").result().loss_fn_outputs
    torch.testing.assert_close(output["logprobs"].to_torch(), plain_logprobs(plain, data[0]), atol=1e-4, rtol=0)
    cross_entropy(plain, data).backward()
    assert gradient_error(ann, client, plain) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "marker"), [("train_attn", "self_attn"), ("train_mlp", "mlp"), ("train_unembed", "lm_head")]
)
def test_a_model_trains_only_the_layers_that_it_names(ann, part, marker):
    layers = {"train_attn": False, "train_mlp": False, "train_unembed": False, part: True}
    plain = ann.in_peft(client := ann.trained(**layers))
    assert all(marker in name for name in lora_of(plain))
    client.forward_backward(CHATS, "cross_entropy")
    cross_entropy(plain, CHATS).backward()
    assert gradient_error(ann, client, plain) < 1e-4


def test_each_model_follows_torchs_adam_with_its_own_settings(ann):
    settings = [(0.01, 0.5, 0.7, 1e-2, 0.3, 0.0), (0.003, 0.9, 0.95, 1e-3, 0.0, 2.0)]
    clients = [ann.new(rank=2), ann.new(rank=5)]
    plains = [ann.in_peft(client) for client in clients]
    adams = [torch.optim.AdamW(lora_of(plain).values()) for plain in plains]
    for step, example in enumerate(CHATS, 1):
        for client, plain, adam, own in zip(clients, plains, adams, settings, strict=True):
            rate, beta1, beta2, eps, decay, clip = own
            client.forward_backward([example], "cross_entropy")
            given = {"beta1": beta1, "beta2": beta2, "eps": eps, "weight_decay": decay, "grad_clip_norm": clip}
            metrics = client.optim_step(tinker.AdamParams(learning_rate=rate / step, **given)).result().metrics
            cross_entropy(plain, [example]).backward()
            norm = torch.nn.utils.clip_grad_norm_(lora_of(plain).values(), clip or float("inf"))
            adam.param_groups[0].update(lr=rate / step, betas=(beta1, beta2), eps=eps, weight_decay=decay)
            adam.step()
            adam.zero_grad()
            assert metrics["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    for client, plain in zip(clients, plains, strict=True):
        torch.testing.assert_close(ann.weights(client), lora_of(plain), atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [("capped", {}), ("linear", {}), ("qwen3", {"checkpoint_activations": True}), ("llama", {"dtype": "mixed"})],
)
def test_other_engines_learn_and_sample_with_the_same_lora(tmp_path, architecture, settings):
    tiny.model(architecture, tie_word_embeddings=True).save_pretrained(model := str(tmp_path / "model"))
    tiny.tokenizer("smollm2").save_pretrained(model)
    tolerance = 0.1 if "dtype" in settings else 1e-4
    with in_thread(model, **{"dtype": "float32"} | settings) as (url, _), (user := User(url, model)).service:
        plain = user.in_peft(client := user.trained())
        sampler, params = client.save_weights_and_get_sampling_client().result(), tinker.SamplingParams(max_tokens=4)
        [reply] = sampler.sample(tinker.ModelInput.from_ints(PROMPT), 1, params).result().sequences
        expected = plain_logprobs(plain, supervised(PROMPT + reply.tokens))[5:]
        assert reply.logprobs == pytest.approx(expected.tolist(), abs=tolerance)
        client.forward_backward(CHATS, "cross_entropy")
        cross_entropy(plain, CHATS).backward()
        assert gradient_error(user, client, plain) < tolerance
