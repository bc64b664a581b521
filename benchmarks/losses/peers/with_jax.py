"""JAX under `jit`, in each form that might be its fastest."""

import operator
from collections import Counter
from functools import partial, reduce
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.jet import jet

from benchmarks.losses.peers import pure
from benchmarks.losses.steps import Step

LIB = SimpleNamespace(
    **{name: getattr(jax, name) for name in ("grad", "jvp", "vmap")},
    **{name: getattr(jnp, name) for name in ("abs", "exp", "sqrt", "tanh")},
    **{name: getattr(jnp, name) for name in ("eye", "linspace", "zeros", "zeros_like")},
    **{name: getattr(jax.nn, name) for name in ("leaky_relu", "relu", "sigmoid", "silu")},
    softmax=jax.nn.softmax,
    rsqrt=jax.lax.rsqrt,
    stop_gradient=jax.lax.stop_gradient,
    gelu=partial(jax.nn.gelu, approximate=False),
    softplus_10=lambda x: jax.nn.softplus(10 * x) / 10,
    linear=lambda x, weight, bias: x @ weight.T if bias is None else x @ weight.T + bias,
    add_at=lambda total, index, terms: total.at[index].add(terms),
    cross_entropy=lambda logits, labels: (
        -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()
    ),
    fold=lambda step, state, xs, unroll: jax.lax.scan(
        lambda state, x: (step(state, x), None), state, xs, unroll=unroll
    )[0],
)


def by_jet(lib, w, x, terms):
    """For terms along one column each."""
    found = {}
    for column in range(x.shape[1]):
        order = max(term.count(str(column)) for term in terms)
        series = [jnp.zeros_like(x).at[:, column].set(1), *[jnp.zeros_like(x)] * (order - 1)]
        found[""], higher = jet(lambda x: pure.mlp(lib, w, x, jnp.tanh), (x,), (series,))
        found |= {str(column) * (k + 1): value for k, value in enumerate(higher)}
    return [found[term] for term in terms]


def partitions(term):
    if not term:
        yield ()
        return
    for rest in partitions(term[1:]):
        yield (term[0], *rest)
        for i, block in enumerate(rest):
            yield (*rest[:i], term[0] + block, *rest[i + 1 :])


def tanh_derivatives(z, order):
    y, polynomial = jnp.tanh(z), np.polynomial.Polynomial([0, 1])
    found = [y]
    for _ in range(order):
        polynomial = polynomial.deriv() * np.polynomial.Polynomial([1, 0, -1])
        found.append(reduce(lambda total, c: total * y + float(c), polynomial.coef[::-1], 0.0))
    return found


def by_hand(lib, w, x, terms):
    """Each derivative carried from layer to layer by Faà di Bruno's formula."""
    needed = sorted({block for term in terms for split in partitions(term) for block in split})
    h = {term: jnp.zeros_like(x).at[:, int(term[0])].set(len(term) == 1) for term in needed}
    h[""] = x
    for index, (weight, bias) in enumerate(pure.layers(w)):
        if index:
            slopes = tanh_derivatives(h[""], max(map(len, terms)))
            h = {
                term: sum(
                    reduce(operator.mul, [h[block] for block in split], count * slopes[len(split)])
                    for split, count in Counter(tuple(sorted(s)) for s in partitions(term)).items()
                )
                for term in h
            }
        h = {term: lib.linear(z, weight, None if term else bias) for term, z in h.items()}
    return [h[term] for term in terms]


def laplacian_by_hand(lib, w, x):
    (weight, bias), *later = pure.layers(w)
    z, jacobian, laplacian = lib.linear(x, weight, bias), weight.T[:, None], 0
    for weight, bias in later:
        y, first, second = tanh_derivatives(z, 2)
        laplacian = (first * laplacian + second * (jacobian**2).sum(0)) @ weight.T
        z, jacobian = lib.linear(y, weight, bias), (first * jacobian) @ weight.T
    return laplacian


def laplacian_by_folx(lib, w, x):
    import folx

    at_point = folx.forward_laplacian(lambda point: pure.mlp(lib, w, point, jnp.tanh))
    return jax.vmap(lambda point: at_point(point).laplacian)(x)


def convolve(x, weight, bias):
    return jax.lax.conv(x, weight, (2, 2), ((1, 1), (1, 1))) + bias[:, None, None]


def convolve_patches(x, weight, bias):
    """As one matrix product: with blocks of 2×2 pixels as channels, the kernel is 2×2."""
    (count, channels, size, _), half = x.shape, x.shape[2] // 2
    x = jnp.pad(x.transpose(0, 2, 3, 1), ((0, 0), (1, 1), (1, 1), (0, 0)))
    blocks = x.reshape(count, size // 2 + 1, 2, size // 2 + 1, 2 * channels).swapaxes(2, 3)
    patches = jnp.stack([blocks[:, i : i + half, j : j + half] for i in (0, 1) for j in (0, 1)], 3)
    matrix = weight.reshape(-1, channels, 2, 2, 2, 2).transpose(2, 4, 3, 5, 1, 0)
    y = patches.reshape(count * half * half, -1) @ matrix.reshape(16 * channels, -1) + bias
    return y.reshape(count, half, half, -1).transpose(0, 3, 1, 2)


OPTIONS = {
    "reverse": {"by": pure.reverse},
    "forward": {"by": pure.forward},
    "jet": {"by": by_jet},
    "Taylor by hand": {"by": by_hand},
    "Hessian trace": {"by": pure.hessian_trace},
    "folx": {"by": laplacian_by_folx},
    "Laplacian by hand": {"by": laplacian_by_hand},
    "scan": {},
    "scan, unrolled by 4": {"unroll": 4},
    "convolutions": {"convolve": convolve},
    "patches": {"convolve": convolve_patches},
    "": {},
}


def step(name, workload, form, cache, platform="cpu"):
    jax.config.update("jax_platforms", platform)
    jax.config.update("jax_default_matmul_precision", "float32")  # A GPU would round to TF32.
    jax.config.update("jax_compilation_cache_dir", str(cache / "jax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # Each step is waited for, so handing it to another thread would only add to its time.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    loss = partial(pure.form_of(name, OPTIONS[form]), LIB)
    weights = {
        key: jnp.asarray(w.numpy(force=True)) for key, w in workload.model.named_parameters()
    }
    args = [jnp.asarray(x.numpy(force=True)) for x in workload.args]
    compiled = jax.jit(jax.value_and_grad(loss)).lower(weights, *args).compile()

    def run():
        value, gradients = compiled(weights, *args)
        value.block_until_ready()  # All the results of one call become ready together.
        return gradients

    return Step(run, lambda gradients: [np.asarray(gradients[key]) for key in weights])
