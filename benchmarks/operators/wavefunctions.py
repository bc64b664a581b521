"""The local kinetic energy of a FermiNet-like wavefunction: `gg.laplacian` beside folx.

python -m benchmarks.operators.wavefunctions [ELECTRONS ...]

Each gives the gradient and the Laplacian of log |psi| for a batch of walkers, with no backward
pass. folx runs under `jit` with its sparsity on, on eight walkers at a time, which is quicker than
all at once; of several `--batches`, the fastest counts. The answers are compared before anything is
timed. folx comes with `pip install ".[peers]"`.
"""

import argparse
import os
import statistics
import time
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch

import gradgrad as gg
from benchmarks.harness.timing import turns
from benchmarks.harness.worker import Worker
from benchmarks.operators.scaling import table

WIDTH, PAIR_WIDTH, LAYERS, DETERMINANTS, NUCLEI = 64, 16, 3, 4, 2
WALKERS = {4: 512, 10: 128, 30: 32}
# folx keeps a Jacobian sparse while each entry depends on at most two electrons.
_SPARSITY = 6
_CPU_SECONDS = 600


def problem(electrons):
    """The weights, and the positions of the walkers."""
    draw = np.random.default_rng(0).standard_normal

    def layer(inputs, outputs):
        return draw((inputs, outputs)) / inputs**0.5, 0.1 * draw(outputs)

    ones = [4 * NUCLEI, *[WIDTH] * LAYERS]
    twos = [4, *[PAIR_WIDTH] * (LAYERS - 1)]
    orbitals = DETERMINANTS * electrons // 2
    weights = {
        "nuclei": draw((NUCLEI, 3)),
        "one": [layer(3 * one + 2 * two, WIDTH) for one, two in zip(ones, twos, strict=False)],
        "two": [layer(two, PAIR_WIDTH) for two in twos[:-1]],
        "orbitals": [layer(WIDTH, orbitals) for _ in range(2)],
        "decays": [0.5 + 0.1 * draw((NUCLEI, orbitals)) for _ in range(2)],
    }
    return weights, draw((WALKERS.get(electrons, 32), electrons, 3))


def log_amplitude(lib, w, x):
    """Of electrons at `x[..., electron, axis]`, of which the first half has spin up."""
    count = x.shape[-2]
    spins, eye = (slice(0, count // 2), slice(count // 2, count)), lib.eye(count)[..., None]
    to_nuclei = x[..., None, :] - w["nuclei"]
    apart = x[..., :, None, :] - x[..., None, :, :]
    radii = lib.sqrt((to_nuclei**2).sum(-1))[..., None]
    distances = lib.sqrt(((apart + eye) ** 2).sum(-1))[..., None] * (1 - eye)
    one = lib.concatenate([to_nuclei, radii], -1).reshape(*x.shape[:-1], -1)
    two = lib.concatenate([apart, distances], -1)
    for depth, (weight, bias) in enumerate(w["one"]):
        means = [lib.broadcast_to(one[..., s, :].mean(-2)[..., None, :], one.shape) for s in spins]
        pairs = [two[..., s, :].mean(-2) for s in spins]
        new = lib.tanh(lib.concatenate([one, *means, *pairs], -1) @ weight + bias)
        one = one + new if depth else new
        for weight, bias in w["two"][depth : depth + 1]:
            new = lib.tanh(two @ weight + bias)
            two = two + new if depth else new
    sign, log = 1, 0
    for spin, (weight, bias), decay in zip(spins, w["orbitals"], w["decays"], strict=True):
        envelope = lib.exp(-radii[..., spin, :, :] * decay).sum(-2)
        matrices = (one[..., spin, :] @ weight + bias) * envelope
        matrices = matrices.reshape(*x.shape[:-2], count // 2, DETERMINANTS, count // 2)
        signs, logs = lib.linalg.slogdet(matrices.swapaxes(-2, -3))
        sign, log = sign * signs, log + logs
    # A constant keeps the determinants in range, and changes no derivative.
    return lib.log(lib.abs((sign * lib.exp(log + count)).sum(-1)))


def _converted(convert, tree):
    if isinstance(tree, dict):
        return {name: _converted(convert, item) for name, item in tree.items()}
    if isinstance(tree, list | tuple):
        return [_converted(convert, item) for item in tree]
    return convert(tree.astype(np.float32))


def by_gradgrad(electrons):
    weights, x = _converted(torch.from_numpy, problem(electrons))
    derivatives = gg.compile(gg.laplacian(partial(log_amplitude, torch, weights), full=True))
    return torch.no_grad()(lambda: derivatives(x)[1:])


def by_folx(batch, electrons):
    import folx
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    weights, x = _converted(jax.numpy.asarray, problem(electrons))

    def derivatives(weights, x):
        def of_one(x):
            amplitude = partial(log_amplitude, jax.numpy, weights)
            found = folx.forward_laplacian(amplitude, sparsity_threshold=_SPARSITY)(x)
            return found.jacobian.dense_array.reshape(x.shape), found.laplacian

        return (folx.batched_vmap(of_one, batch) if batch else jax.vmap(of_one))(x)

    compiled = jax.jit(derivatives)
    return lambda: jax.block_until_ready(compiled(weights, x))


_state = SimpleNamespace()


def prepare(build, electrons):
    """The answers, and the seconds that the first call took."""
    start, _state.run = time.perf_counter(), build(electrons)
    return [*map(np.asarray, _state.run())], time.perf_counter() - start


def timed(seconds):
    return turns([_state.run], least=2, seconds=seconds)[0][1:]


def row(electrons, options):
    builders = [by_gradgrad, *(partial(by_folx, batch) for batch in options.batches)]
    with ExitStack() as stack:
        workers = [
            stack.enter_context(Worker(options.threads, _CPU_SECONDS, False)) for _ in builders
        ]
        pairs = zip(workers, builders, strict=True)
        answers, firsts = zip(*(w.call(prepare, b, electrons) for w, b in pairs), strict=True)
        for theirs in answers[1:]:
            for a, b in zip(answers[0], theirs, strict=True):
                # A walker near a node has huge derivatives, which float32 cannot settle.
                if not np.median(abs(a - b) / abs(b)) < 1e-3:
                    raise RuntimeError("gradgrad and folx disagree")
        rounds = [[w.call(timed, options.seconds) for w in workers] for _ in range(options.rounds)]
    ours, *others = (
        1e3 * statistics.median(t for times in own for t in times)
        for own in zip(*rounds, strict=True)
    )
    best = others.index(min(others))
    times = ours, others[best], others[best] / ours, firsts[0], firsts[1 + best]
    return electrons, len(answers[0][0]), *times


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("electrons", nargs="*", type=int, default=[*WALKERS], help="even numbers")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contender")
    parser.add_argument("--seconds", type=float, default=0.5, help="length of a turn")
    parser.add_argument(
        "--batches", type=int, nargs="+", default=[8], help="walkers at once in folx; 0 is all"
    )
    options = parser.parse_args()
    if any(count < 2 or count % 2 for count in options.electrons):
        parser.error("each number of electrons must be even, and at least 2")
    table(
        "Milliseconds for the gradient and the Laplacian of a batch of walkers",
        ("electrons", "walkers", "gradgrad", "folx", "speed", "our first call, s", "folx's, s"),
        (row(count, options) for count in options.electrons),
    )
