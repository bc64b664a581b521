import torch

from gradgrad._optim.lbfgs import _CurvaturePairs


def test_the_ring_gives_the_direction_of_the_textbook_recursion():
    size, kept = 7, 3
    root = torch.randn(size, size, dtype=torch.float64)
    hessian, identity = root @ root.T + torch.eye(size), torch.eye(size, dtype=torch.float64)
    history, pairs = _CurvaturePairs({}, kept), []
    for _ in range(3 * kept):
        move, gradient = torch.randn(2, size, dtype=torch.float64)
        change = hessian @ move
        pairs.append((move, change))
        inverse = identity * move.norm() / change.norm()
        for s, y in pairs[-kept:]:
            projection = identity - s.outer(y) / s.dot(y)
            inverse = projection @ inverse @ projection.T + s.outer(s) / s.dot(y)
        found = history.update(2 * move, 0.5, gradient - change, gradient)
        torch.testing.assert_close(found, -inverse @ gradient)
