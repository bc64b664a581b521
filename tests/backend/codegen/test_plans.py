from gradgrad._backend.codegen.plans import Plans


def test_a_size_that_drifts_across_a_class_keeps_its_plan():
    plans = Plans(None, lambda typical, target: typical)
    assert {plans.plan((pairs,), "cpu") for pairs in (1_100, 1_010, 700, 5_000)} == {(4_096,)}
    assert plans.plan((300,), "cpu") == (512,)
