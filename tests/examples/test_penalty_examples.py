"""The longer examples, on budgets that are just large enough to show their point."""

import pytest
import torch

pytestmark = pytest.mark.filterwarnings("error:.*eager")


def test_sobolev(tmp_path):
    from examples import sobolev

    errors = sobolev.main(steps=600, out=tmp_path)
    assert errors["values and slopes"] < errors["values alone"] / 2
    assert (tmp_path / "sobolev.png").exists()


def test_gan_mixture(tmp_path):
    from examples import gan_mixture

    results = gan_mixture.main(rounds=40, out=tmp_path)
    # The chance that a two-dimensional Gaussian falls within 3σ is 1 - exp(-4.5).
    assert results["data"] == pytest.approx((8, 0.989), abs=0.01)
    # An untrained generator stays near the origin, far from every mode.
    assert results["WGAN-GP"][1] > 0 and results["R1"][1] > 0
    assert (tmp_path / "gan_mixture.png").exists()


def test_robust_digits():
    pytest.importorskip("sklearn")
    from examples import robust_digits

    results = robust_digits.main(steps=200)
    assert all(clean > 0.9 for clean, _ in results.values())
    assert results["plain"][1] < results["jacobian_penalised"][1] < results["adversarial"][1]


def test_force_field(tmp_path):
    from examples import force_field

    position, pairs, _, energy, force = force_field.random_batch()
    apart = position[pairs[0]] - position[pairs[1]]
    r = apart.norm(dim=1, keepdim=True)
    pushes = (48 * r**-14 - 24 * r**-8) * apart
    torch.testing.assert_close(force, torch.zeros_like(force).index_add(0, pairs[0], pushes))
    torch.testing.assert_close(energy.sum(), 2 * (r**-12 - r**-6).sum())

    results = force_field.main(steps=100, out=tmp_path)
    assert results["energies and forces"][1] < results["energies alone"][1] / 2
    assert (tmp_path / "force_field.png").exists()


def test_adversarial_distilbert_on_a_tiny_model(tmp_path):
    transformers = pytest.importorskip("transformers")
    from examples import adversarial_distilbert

    words = [word for verdicts in adversarial_distilbert.VERDICTS for word in verdicts]
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    (tmp_path / "vocab.txt").write_text("\n".join(vocabulary))
    config = transformers.DistilBertConfig(
        vocab_size=len(vocabulary),
        dim=8,
        hidden_dim=8,
        n_layers=1,
        n_heads=2,
        initializer_range=0.3,
    )
    transformers.DistilBertForSequenceClassification(config).save_pretrained(tmp_path)
    results = adversarial_distilbert.main(tmp_path, steps=2)
    assert all(attacked > clean for clean, attacked in results.values())
    assert len({tuple(losses) for losses in results.values()}) == 3
