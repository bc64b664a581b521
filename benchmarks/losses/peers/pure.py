"""The workloads as pure functions, for JAX and for `torch.func` alike.

Each is `loss(lib, w, *args)`. `lib` holds one library's operations, and `w` has the weights under
the names that PyTorch gives them. A keyword argument picks between forms of one computation.
"""

import math
from functools import partial


def layers(w, prefix=""):
    count = sum(name.startswith(prefix) and name.endswith("weight") for name in w)
    return [(w[f"{prefix}{2 * i}.weight"], w.get(f"{prefix}{2 * i}.bias")) for i in range(count)]


def mlp(lib, w, x, activation, prefix=""):
    *hidden, last = layers(w, prefix)
    for weight, bias in hidden:
        x = activation(lib.linear(x, weight, bias))
    return lib.linear(x, *last)


def dense(lib, w, name, x):
    return lib.linear(x, w[f"{name}.weight"], w[f"{name}.bias"])


def output_and_slope(lib, f, x):
    def summed(x):
        y = f(x)
        return y.sum(), y

    slope, y = lib.grad(summed, has_aux=True)(x)
    return y, slope


def penalised(lib, score, x):
    y, slope = output_and_slope(lib, score, x)
    return (y**2).mean() + (slope**2).sum() / x.shape[0]


def lyapunov(lib, w, x):
    def energy(x):
        return lib.tanh(mlp(lib, w, x, lib.tanh)).sum()

    return lib.grad(energy)(x) @ (4 * x * (x @ x) - 4 * x)


# A way to differentiate takes terms such as "" (the value) and "001" (twice along column 0, once
# along column 1). It gives a `(points, outputs)` array for each.


def forward(lib, w, x, terms):
    def along(f, column):
        direction = lib.zeros_like(x) + lib.eye(x.shape[1])[column]
        return lambda x: lib.jvp(f, (x,), (direction,))[1]

    def term(columns):
        f = lambda x: mlp(lib, w, x, lib.tanh)  # noqa: E731
        for column in columns:
            f = along(f, int(column))
        return f(x)

    # The compiler merges what the terms have in common.
    return [term(columns) for columns in terms]


def burgers(lib, w, x, *, by):
    u, u_x, u_t, u_xx = by(lib, w, x, ["", "0", "1", "00"])
    return ((u_t + u * u_x - 0.01 / math.pi * u_xx) ** 2).mean()


def kuramoto(lib, w, x, *, by):
    u, u_x, u_t, u_xx, u_xxxx = by(lib, w, x, ["", "0", "1", "00", "0000"])
    return ((u_t + u * u_x + u_xx + u_xxxx) ** 2).mean()


def navier_stokes(lib, w, x, *, by):
    terms = ["0", "1", "00", "01", "11", "02", "12", "000", "001", "011", "111"]
    found = by(lib, w, x, terms)
    p_x, p_y = found[0][:, 1], found[1][:, 1]
    psi = {term: value[:, 0] for term, value in zip(terms, found, strict=True)}
    return momentum(psi, p_x, p_y)


def momentum(psi, p_x, p_y):
    u, v = psi["1"], -psi["0"]
    first = psi["12"] + u * psi["01"] + v * psi["11"] + p_x - 0.01 * (psi["001"] + psi["111"])
    second = -psi["02"] - u * psi["00"] - v * psi["01"] + p_y + 0.01 * (psi["000"] + psi["011"])
    return (first**2).mean() + (second**2).mean()


def reverse(lib, w, x, terms):
    """Nested gradients, for one output. Each level hands on all that the lower ones found."""

    def level(depth):
        def at(x):
            if depth == 0:
                return {"": mlp(lib, w, x, lib.tanh)[:, 0]}

            def summed(x):
                found = level(depth - 1)(x)
                return found["0" * (depth - 1)].sum(), found

            slope, found = lib.grad(summed, has_aux=True)(x)
            return {**found, **{"0" * (depth - 1) + str(i): slope[:, i] for i in range(x.shape[1])}}

        return at

    found = level(max([len(term) for term in terms]))(x)
    return [found[term] for term in terms]


def navier_stokes_reverse(lib, w, x):
    def slope_of(f, column):
        return lib.grad(lambda x: f(x)[:, column].sum())

    def net(x):
        return mlp(lib, w, x, lib.tanh)

    first = slope_of(net, 0)
    of_x, of_y = slope_of(first, 0), slope_of(first, 1)
    slopes = {"": first, "0": of_x, "1": of_y, "00": slope_of(of_x, 0), "11": slope_of(of_y, 1)}
    psi = {}
    for term, f in slopes.items():
        slope = f(x)
        for column in range(3):
            psi["".join(sorted(term + str(column)))] = slope[:, column]
    pressure = slope_of(net, 1)(x)
    return momentum(psi, pressure[:, 0], pressure[:, 1])


def hessian_trace_in_reverse(lib, w, x):
    _, pull = lib.vjp(lib.grad(lambda x: mlp(lib, w, x, lib.tanh).sum()), x)
    diagonal = lib.vmap(lambda direction: pull(lib.zeros_like(x) + direction)[0] @ direction)
    return diagonal(lib.eye(x.shape[1])).sum(0)


def hessian_trace(lib, w, x):
    slope = lib.grad(lambda x: mlp(lib, w, x, lib.tanh).sum())

    def diagonal(direction):
        return lib.jvp(slope, (x,), (lib.zeros_like(x) + direction,))[1] @ direction

    return lib.vmap(diagonal)(lib.eye(x.shape[1])).sum(0)


def poisson(lib, w, x, *, by):
    return ((by(lib, w, x) - 1) ** 2).mean()


def eikonal(lib, w, x):
    distance, slope = output_and_slope(lib, lambda x: mlp(lib, w, x, lib.softplus_10), x)
    return lib.abs(distance).mean() + ((lib.sqrt((slope**2).sum(1)) - 1) ** 2).mean()


def gru_cell(lib, state, given, recurrent):
    (h,), n = state, state[0].shape[1]
    gates = lib.sigmoid(given[:, : 2 * n] + recurrent[:, : 2 * n])
    new = lib.tanh(given[:, 2 * n :] + gates[:, :n] * recurrent[:, 2 * n :])
    return (new + gates[:, n:] * (h - new),)


def lstm_cell(lib, state, given, recurrent):
    gates, n = given + recurrent, state[0].shape[1]
    enter, forget, new, leave = [gates[:, i * n : (i + 1) * n] for i in range(4)]
    c = lib.sigmoid(forget) * state[1] + lib.sigmoid(enter) * lib.tanh(new)
    return lib.sigmoid(leave) * lib.tanh(c), c


def last_state(lib, w, x, cell, unroll, prefix=""):
    given = lib.linear(x.swapaxes(0, 1), w[f"{prefix}weight_ih_l0"], w[f"{prefix}bias_ih_l0"])
    weight, bias = w[f"{prefix}weight_hh_l0"], w[f"{prefix}bias_hh_l0"]
    start = (lib.zeros((x.shape[0], weight.shape[1])),) * (2 if cell is lstm_cell else 1)

    def step(state, given):
        return cell(lib, state, given, lib.linear(state[0], weight, bias))

    return lib.fold(step, start, given, unroll)[0]


def gru_penalty(lib, w, x, *, unroll=1):
    return penalised(lib, lambda x: last_state(lib, w, x, gru_cell, unroll).sum(1), x)


def lstm_penalty(lib, w, x, *, unroll=1):
    return penalised(lib, lambda x: last_state(lib, w, x, lstm_cell, unroll).sum(1), x)


def adversarial_text(lib, w, tokens, labels, *, unroll=1):
    def at(vectors):
        state = last_state(lib, w, vectors, gru_cell, unroll, "gru.")
        return lib.cross_entropy(dense(lib, w, "head", state), labels)

    vectors = w["embed.weight"][tokens]
    clean, slope = output_and_slope(lib, at, vectors)
    slope = lib.stop_gradient(slope)
    length = lib.sqrt((slope**2).sum((1, 2))).clip(1e-12)
    return clean + at(vectors + 0.5 * slope / length[:, None, None])


def r1_conv(lib, w, x, *, convolve):
    def score(x):
        for name in "024":
            x = lib.leaky_relu(convolve(x, w[f"{name}.weight"], w[f"{name}.bias"]), 0.2)
        return dense(lib, w, "7", x.reshape(x.shape[0], -1))

    return penalised(lib, score, x)


def attention_penalty(lib, w, x):
    def norm(name, x):
        centred = x - x.mean(-1)[..., None]
        scaled = centred * lib.rsqrt((centred**2).mean(-1) + 1e-5)[..., None]
        return scaled * w[f"{name}.weight"] + w[f"{name}.bias"]

    def score(x):
        packed = lib.linear(x, w["self_attn.in_proj_weight"], w["self_attn.in_proj_bias"])
        heads = packed.reshape(*x.shape[:2], 3, 4, -1)
        q, k, v = [heads[:, :, i].swapaxes(1, 2) for i in range(3)]
        mixed = lib.softmax(q / math.sqrt(q.shape[-1]) @ k.swapaxes(2, 3), -1) @ v
        mixed = mixed.swapaxes(1, 2).reshape(x.shape)
        x = norm("norm1", x + dense(lib, w, "self_attn.out_proj", mixed))
        inner = lib.gelu(dense(lib, w, "linear1", x))
        return norm("norm2", x + dense(lib, w, "linear2", inner))[:, 0, 0]

    return penalised(lib, score, x)


def forces(lib, w, species, position, edges, target):
    source, sink = edges[0], edges[1]

    def energy(position):
        length = lib.sqrt(((position[source] - position[sink]) ** 2).sum(1))
        basis = lib.exp(-4 * (length[:, None] - lib.linspace(0, 5, 16)) ** 2)
        h = w["species.weight"][species]
        for i in range(3):
            message = h[source] * mlp(lib, w, basis, lib.silu, f"filters.{i}.")
            received = lib.add_at(lib.zeros_like(h), sink, message)
            h = h + mlp(lib, w, received / 11, lib.silu, f"updates.{i}.")
        return mlp(lib, w, h, lib.silu, "energy.").sum()

    return ((lib.grad(energy)(position) + target) ** 2).mean()


def maml(lib, w, x, y):
    def error(w, x, y):
        return ((mlp(lib, w, x, lib.relu) - y) ** 2).mean()

    def adapted_error(x, y):
        slopes = lib.grad(error)(w, x[:10], y[:10])
        return error({name: w[name] - 0.01 * slopes[name] for name in w}, x[10:], y[10:])

    return lib.vmap(adapted_error)(x, y).mean()


def form_of(name, options):
    """The loss of the workload `name`, with these keyword arguments."""
    if name == "navier_stokes" and options["by"] is reverse:
        return navier_stokes_reverse
    return partial(globals()[name], **options)
