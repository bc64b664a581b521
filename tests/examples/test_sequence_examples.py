"""The examples of loops, on budgets that are just large enough to show their point."""

import pytest

pytestmark = pytest.mark.filterwarnings("error:.*eager")


def test_maml(tmp_path):
    from examples import maml

    errors = maml.main(steps=3_000, test_tasks=100, out=tmp_path)
    # Predicting zero gives the mean square of a sinusoid, which is 4.25.
    assert errors[10] < errors[1] < 3
    assert (tmp_path / "maml.png").exists()


def test_noisy_sequences():
    pytest.importorskip("sklearn")
    from examples import noisy_sequences

    results = noisy_sequences.main(steps=150)
    assert results["penalised"][0] > 0.85
    assert results["penalised"][-1] > results["plain"][-1] + 0.03
