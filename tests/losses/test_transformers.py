"""Models that were not written here, unchanged and with their default attention."""

import pytest
import torch
from torch.testing import assert_close

import gradgrad as gg
from tests.oracles import assert_gradient_is_slope, eager_and_compiled, slope

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"initializer_range": 0.3}
TEXT = SIZES | {"vocab_size": 11, "max_position_embeddings": 8}
PADDING = torch.tensor([[1, 1, 1, 1], [1, 1, 1, 0], [1, 1, 0, 0]])


def bert():
    config = transformers.BertConfig(intermediate_size=16, **TEXT)
    model = transformers.BertForSequenceClassification(config)
    return model, lambda x: model(inputs_embeds=x, attention_mask=PADDING).logits, (3, 4, 8)


def gpt2():
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **TEXT)
    model = transformers.GPT2LMHeadModel(config)
    return model, lambda x: model(inputs_embeds=x, attention_mask=PADDING).logits[:, 1], (3, 4, 8)


def vit():
    config = transformers.ViTConfig(intermediate_size=16, image_size=4, patch_size=2, **SIZES)
    model = transformers.ViTForImageClassification(config)
    return model, lambda x: model(pixel_values=x).logits, (3, 3, 4, 4)


@eager_and_compiled
@pytest.mark.parametrize("build", [bert, gpt2, vit])
def test_an_input_gradient_penalty_agrees_with_finite_differences(prepare, build):
    model, logits, shape = build()
    model.double().eval()
    assert model.config._attn_implementation == "sdpa"
    x = torch.randn(shape, dtype=torch.float64)
    penalty = prepare(lambda x: gg.losses.gradient_penalty(logits, x))

    # A function's slope along its own gradient is that gradient's squared norm.
    leaf = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(logits(leaf).sum(), leaf)
    expected = slope(lambda s: logits(x + s * gradient).sum(), step=1e-4) / len(x)
    assert_close(penalty(x), expected)
    assert_gradient_is_slope(lambda: penalty(x), model.parameters())


@pytest.mark.parametrize("build", [bert, gpt2, vit])
def test_their_rows_do_not_count_as_mixed(build):
    model, logits, shape = build()
    model.double().eval()
    x, v = torch.randn(2, *shape, dtype=torch.float64)
    gradient = gg.grad(lambda x: logits(x)[:, 0])(x)
    expected = slope(lambda s: logits(x + s * v)[:, 0], step=1e-4)
    assert_close((gradient * v).flatten(1).sum(1), expected)


@eager_and_compiled
def test_an_attack_on_tied_embeddings_shares_its_dropout(prepare):
    model, tokens = gpt2()[0].train(), torch.randint(11, (3, 4))

    def losses(tokens, epsilon):
        loss = lambda: model(tokens, attention_mask=PADDING, labels=tokens).loss  # noqa: E731
        return gg.losses.adversarial(loss, model.transformer.wte.weight, epsilon, dim=(0, 1))

    # With the same masks, a small move raises the loss by its length times the gradient's norm.
    clean, perturbed = prepare(losses)(tokens, 0.003)
    (gradient,) = torch.autograd.grad(clean, model.lm_head.weight)
    assert_close((perturbed - clean) / 0.003, gradient.norm(), rtol=0.02, atol=0)
