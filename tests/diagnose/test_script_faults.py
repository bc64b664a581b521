"""Faults of whole scripts. Each is found as its kind and at its line, and nothing else is."""

import pytest

from tests.diagnose.scripts import assert_as_marked, cases, some_by_default

WEIGHTS = """
## a loss wrapped in Variable
optimizer = Adam(net.parameters())
for _ in range(9):
    loss = slope_loss(net)
    loss = torch.autograd.Variable(loss, requires_grad=True)  # inert_term
    optimizer.zero_grad(); loss.backward(); optimizer.step()

## a loss rebuilt from its number
optimizer = Adam(net.parameters())
for _ in range(9):
    value = slope_loss(net).item()
    loss = torch.tensor(value, requires_grad=True)  # inert_term
    optimizer.zero_grad(); loss.backward(); optimizer.step()

## a term that is detached and then requires grad
optimizer = Adam(net.parameters())
for _ in range(9):
    penalty = slope_loss(net).detach().requires_grad_()  # inert_term
    optimizer.zero_grad(); (net(points()).mean() + penalty).backward(); optimizer.step()

## an output that is detached, beside points that require grad
optimizer = Adam(net.parameters())
for _ in range(9):
    x = points()
    slope = d(net(x), x).detach()  # inert_term
    optimizer.zero_grad(); (slope - x).square().mean().backward(); optimizer.step()

## a frozen model
optimizer = Adam(net.requires_grad_(False).parameters())
for _ in range(9):
    optimizer.zero_grad()
    slope_loss(net).backward()  # inert_term
    optimizer.step()

## a coefficient that no optimizer holds
rate = nn.Parameter(torch.tensor(1.0))
optimizer = Adam(net.parameters())  # untrained_weight
for _ in range(9):
    optimizer.zero_grad(); slope_loss(lambda x: net(rate * x)).backward()
    nn.utils.clip_grad_norm_([rate, *net.parameters()], 1.0)
    optimizer.step()

## a coefficient that is a plain tensor
rate = torch.tensor(1.0, requires_grad=True)
optimizer = LBFGS(net.parameters())  # untrained_weight
x = points()
def closure():
    optimizer.zero_grad()
    loss = (d(net(x), x) - rate * x).square().mean()
    loss.backward()
    return loss
optimizer.step(closure)

## layers in a plain list
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head = [nn.Linear(2, 2), nn.Linear(2, 2)], nn.Linear(2, 1)
    def forward(self, x):
        return self.head(self.layers[1](self.layers[0](x).tanh()).tanh())
model = Model()
optimizer = Adam(model.parameters())  # untrained_weight
for _ in range(9):
    optimizer.zero_grad(); slope_loss(model).backward(); optimizer.step()

## a second network in the equation
source = mlp()
optimizer = Adam(net.parameters())  # untrained_weight
for _ in range(9):
    x = points()
    optimizer.zero_grad(); (d(net(x), x) - source(x)).square().mean().backward(); optimizer.step()

## a weight that an update by hand leaves out
rate = nn.Parameter(torch.tensor(1.0))
for _ in range(9):
    net.zero_grad()
    (rate * slope_loss(net)).backward()  # untrained_weight
    with torch.no_grad():
        for w in net.parameters():
            w -= 0.01 * w.grad

## an optimizer of another model
optimizer = Adam(net.parameters())  # untrained_weight
net = copy.deepcopy(net)
for _ in range(9):
    optimizer.zero_grad(); slope_loss(net).backward(); optimizer.step()

## two optimizers of one critic
generator = mlp(2, 2)
first = Adam(net.parameters())
second = Adam(net.parameters())  # untrained_weight
for _ in range(9):
    first.zero_grad(); slope_loss(net).backward(); first.step()
    second.zero_grad(); net(generator(points())).mean().backward(); second.step()

## an adversarial term on a network built anew
optimizer = Adam(net.parameters())
for _ in range(9):
    other = mlp()  # inert_term
    other.load_state_dict(net.state_dict())
    optimizer.zero_grad(); (slope_loss(net) + slope_loss(other)).backward(); optimizer.step()

## a layer built anew for the rarer of two optimizers from one line
generator = mlp(2, 2)
first, second = [Adam(each.parameters()) for each in (net, generator)]
for _ in range(9):
    for _ in range(3):
        first.zero_grad(); slope_loss(net).backward(); first.step()
    head = nn.Linear(1, 1)  # inert_term
    second.zero_grad(); head(net(generator(points()))).mean().backward(); second.step()

## a layer built in forward
def model(x):
    layer = nn.Linear(2, 2)  # inert_term
    return net(layer(x))
optimizer = Adam(net.parameters())
for _ in range(9):
    optimizer.zero_grad(); slope_loss(model).backward(); optimizer.step()

## model and optimizer built in the loop
for _ in range(9):
    net = mlp()  # inert_term
    optimizer = Adam(net.parameters())
    optimizer.zero_grad(); slope_loss(net).backward(); optimizer.step()
"""

STEPS = """
## zeroed before the step
optimizer = Adam(net.parameters())
for _ in range(9):
    slope_loss(net).backward()
    print(net[0].weight.grad.norm())
    optimizer.zero_grad()  # lost_gradient
    optimizer.step()

## zeroed in place, under weight decay
optimizer = torch.optim.AdamW(net.parameters())
for _ in range(9):
    slope_loss(net).backward()
    for w in net.parameters():
        w.grad.data.zero_()  # lost_gradient
    optimizer.step()

## zeroed between two terms
optimizer = Adam(net.parameters())
for _ in range(9):
    slope_loss(net).backward()
    net.zero_grad(set_to_none=False)  # lost_gradient
    net(points()).mean().backward()
    optimizer.step()

## zeroed for each part of an accumulation
optimizer = Adam(net.parameters())
for _ in range(9):
    for part in range(3):
        optimizer.zero_grad()  # lost_gradient
        slope_loss(net).backward()
    optimizer.step()

## zeroed at the end of a closure
optimizer, x = LBFGS(net.parameters()), points()
def closure():
    loss = d(net(x), x).square().mean()
    loss.backward()
    optimizer.zero_grad()  # lost_gradient
    return loss
for _ in range(9):
    optimizer.step(closure)

## a penalty after the step
optimizer = Adam(net.parameters())
for _ in range(9):
    optimizer.zero_grad(); net(points()).mean().backward()
    optimizer.step()
    slope_loss(net).backward()  # lost_gradient

## the only pass after the step
optimizer = Adam(net.parameters())
for _ in range(9):
    optimizer.zero_grad()
    optimizer.step()
    slope_loss(net).backward()  # lost_gradient

## no backward pass
optimizer = Adam(net.parameters())
for _ in range(99):
    optimizer.zero_grad(); net(points()).mean().backward
    optimizer.step()  # lost_gradient

## no step
optimizer = Adam(net.parameters())
for _ in range(4):
    optimizer.zero_grad()
    slope_loss(net).backward()  # lost_gradient
    optimizer.step

## no step of the generator
generator = mlp(2, 2)
first, second = Adam(net.parameters()), Adam(generator.parameters())
for _ in range(5):
    first.zero_grad(); slope_loss(net).backward(); first.step()
    second.zero_grad()
    net(generator(points())).mean().backward()  # lost_gradient

## never zeroed in a closure
optimizer, x = LBFGS(net.parameters(), max_iter=4), points()
def closure():
    loss = d(net(x), x).sin().mean()
    loss.backward()  # stale_gradient
    return loss
for _ in range(2):
    optimizer.zero_grad()
    optimizer.step(closure=closure)

## never zeroed
optimizer = Adam(net.parameters())
for _ in range(9):
    slope_loss(net).backward()  # stale_gradient
    nn.utils.clip_grad_norm_(net.parameters(), 1e-3)
    optimizer.step()

## a coefficient that the model's zero_grad misses
rate = nn.Parameter(torch.tensor(1.0))
optimizer = Adam([rate, *net.parameters()])
for _ in range(9):
    net.zero_grad()
    (rate * slope_loss(net)).backward()  # stale_gradient
    optimizer.step()

## never zeroed by hand
for _ in range(9):
    slope_loss(net).backward()  # stale_gradient
    for w in net.parameters():
        w.data = w.data - 0.01 * w.grad
"""

LOSSES = {
    "a reentrant checkpoint": """
        def loss(x):
            h = checkpoint(other, x.detach(), use_reentrant=True)  # inert_term
            return d(net(x + h), x).square().mean()
    """,
    "a Function that gives its input no gradient": """
        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, w):
                ctx.save_for_backward(x)
                return x * w
            @staticmethod
            def backward(ctx, g):
                return None, (g * ctx.saved_tensors[0]).sum(0)
        def loss(x):
            h = Scale.apply(x, other[2].bias)  # wrong_derivative
            return d(net(x + h), x).square().mean()
    """,
    "a Function in NumPy with a wrong slope": """
        class Sine(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return torch.from_numpy(np.sin(x.detach().numpy()))
            @staticmethod
            def backward(ctx, g):
                return g * ctx.saved_tensors[0].sin()
        def loss(x):
            return Sine.apply(net(x)).mean() + slope_loss(net)  # wrong_derivative
    """,
    "NumPy over several lines": """
        def loss(x):
            u = net(x)
            array = u.detach().cpu().numpy()  # not_differentiable
            cubic = 3 * array + array**3
            cubic -= cubic.mean()
            return (d(u, x) + torch.as_tensor(cubic)).square().mean()
    """,
    "NumPy in other functions": """
        def leave(t):
            return {"values": t.detach().numpy()}  # not_differentiable
        def back(a):
            return torch.Tensor(a).float()
        def loss(x):
            table = leave(x)
            envelope = back(np.exp(-table["values"][:, :1]))
            return d(envelope * net(x), x).square().mean()
    """,
    "a list of numbers": """
        def loss(x):
            rows = net(x).tolist()  # not_differentiable
            bent = [[math.sin(value) + 2 for value in row] for row in rows]
            return (d(net(x), x) * torch.tensor(bent)).square().mean()
    """,
    "an FFT along the points": """
        def loss(x):
            spectrum = torch.fft.rfft(other(x), dim=0)  # rows_coupled
            h = torch.fft.irfft(spectrum * torch.arange(4)[:, None], dim=0)
            return d(net(h), x).square().mean()
    """,
    "a convolution along the points": """
        kernel = torch.randn(2, 2, 3)
        def loss(x):
            h = F.conv1d(other(x).T, kernel, padding=1).T  # rows_coupled
            return d(net(h), x).square().mean()
    """,
    "a convolution along a batch of grids": """
        kernel = torch.randn(2, 2, 3, 3)
        def loss(_):
            axes = torch.meshgrid(*[torch.linspace(0, 1, 5)] * 2, indexing="ij")
            x = torch.stack(axes, -1).repeat(3, 1, 1, 1).requires_grad_()
            h = F.conv2d(other(x).permute(0, 3, 1, 2), kernel, padding=1)  # rows_coupled
            u = net(h.permute(0, 2, 3, 1))
            return torch.autograd.grad(u, x, torch.ones_like(u), create_graph=True)[0].std()
    """,
}
TRAINING = """
        other = mlp(2, 2)
        optimizer = Adam([*net.parameters(), *other.parameters()])
        for _ in range(9):
            optimizer.zero_grad(); loss(points()).backward(); optimizer.step()
"""

DEATHS = """
## a guard that raises
loss = (slope_loss(net) - 5).sqrt()  # non_finite
if not loss.isfinite():
    raise ValueError("the loss is NaN")

## a guard that exits
loss = (slope_loss(net) - 5).log()  # non_finite
if math.isnan(loss.item()):
    sys.exit(3)

## a guard that ends the loop
for _ in range(9):
    loss = (slope_loss(net) - 5).log()  # non_finite
    if loss != loss:
        break
    loss.backward()

## a guard on the gradient
(0 * slope_loss(net)).sqrt().backward()  # non_finite
nn.utils.clip_grad_norm_(net.parameters(), 1.0, error_if_nonfinite=True)

## anomaly detection in the last pass
with torch.autograd.detect_anomaly():
    u = net(points())
    root = (u - 9).sqrt()  # non_finite
    torch.where(u > 9, root, u).mean().backward()

## anomaly detection in an inner pass
torch.autograd.set_detect_anomaly(True)
x = points()
root = (0 * net(x)).sqrt()  # non_finite
d(root, x).square().mean().backward()

## a NaN under a scaler
optimizer, scaler = Adam(net.parameters()), torch.amp.GradScaler("cpu")
for _ in range(99):
    root = (0 * net(points())).sqrt()  # non_finite
    optimizer.zero_grad(); scaler.scale(root.mean()).backward()
    scaler.step(optimizer); scaler.update()

## an unused input
x = points()
(u_t,) = torch.autograd.grad(net(x).sum(), x[:, 1], allow_unused=True)  # vanishing_derivative
residual = u_t - 1

## the gradient of a result
x = 2 * points()
net(x).sum().backward()
slope = x.grad  # lost_gradient
slope.square().mean()

## the gradient of the last bias
x = points()
d(net(x), x).square().mean().backward()
total = sum(w.grad.norm() for w in net.parameters())  # lost_gradient

## a loss without a graph
value = slope_loss(net).detach()  # inert_term
value.backward()

## a derivative from before the loop
x = points()
slope, optimizer = d(net(x), x), Adam(net.parameters())
for _ in range(9):
    loss = slope.square().mean()  # stale_graph
    optimizer.zero_grad(); loss.backward(); optimizer.step()
"""

LATER = """
## after passes that weigh the terms
optimizer, x = Adam(net.parameters()), points()
u, trace = net(x), 0
for row in range(40):
    net.zero_grad()
    u[row % 6].backward(retain_graph=True)
    trace += net[0].weight.grad.square().sum().item()
for _ in range(9):
    (slope,) = torch.autograd.grad(net(x).sum(), x)  # inert_term
    loss = slope.square().mean() + trace * net(x).mean()
    optimizer.zero_grad(); loss.backward(); optimizer.step()

## after a fit to data
normed = nn.Sequential(nn.Linear(2, 4), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 1))
optimizer = SGD(normed.parameters(), 0.01)
for step in range(999):
    x = points()
    u = normed(x)  # wrong_derivative
    loss = u.square().mean() if step < 40 else d(d(u, x), x).square().mean()
    optimizer.zero_grad(); loss.backward(); optimizer.step()

## in a script that ends in autograd.grad
normed = nn.Sequential(nn.Linear(2, 4), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 1))
x = points()
u = normed(x)  # wrong_derivative
print(torch.autograd.grad(d(d(u, x), x).sum(), x))

## in the residuals of Gauss-Newton
x, optimizer = points(), gg.optim.GaussNewton(net.parameters(), max_iter=1)
def residuals():
    return gg.grad(net)(x)[:, :1] - x[:, 0].detach()  # broadcast
optimizer.step(residuals)

## a coefficient that Gauss-Newton is not given
x, rate = points(), nn.Parameter(torch.tensor(1.0))
optimizer = gg.optim.GaussNewton(net.parameters())  # untrained_weight
optimizer.step(lambda: gg.grad(net)(x) - rate * x)

## Gauss-Newton on another model
optimizer = gg.optim.GaussNewton(mlp().parameters())  # untrained_weight
x = points()
optimizer.step(lambda: gg.grad(net)(x))

## in a closure of Gauss-Newton
x, optimizer = points(), gg.optim.GaussNewton(net.parameters(), max_iter=1)
def closure():
    loss = (gg.grad(net)(x)[:, :1] - x[:, 0].detach()).square().mean()  # broadcast
    loss.backward()
    return loss
for _ in range(9):
    optimizer.step(closure)
"""

FAULTS = cases(WEIGHTS) | cases(STEPS) | cases(DEATHS) | cases(LATER)
FAULTS |= {name: loss.rstrip() + TRAINING for name, loss in LOSSES.items()}


@pytest.mark.parametrize("name", some_by_default(FAULTS))
def test_fault(name, tmp_path):
    assert "  # " in FAULTS[name]
    assert_as_marked(tmp_path, FAULTS[name])


def test_a_fault_that_comes_later_needs_more_steps(tmp_path):
    script = """
        optimizer = SGD(net.parameters(), 0.01)
        for step in range(999):
            x = points()
            (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=step < 10)  # inert_term
            optimizer.zero_grad(); (slope - net(x)).square().mean().backward(); optimizer.step()
    """
    assert "--steps N" in assert_as_marked(tmp_path, script.replace("  # inert_term", ""))
    assert "and 12 steps" in assert_as_marked(tmp_path, script, steps=12)


def test_findings_name_the_weights_and_the_other_lines(tmp_path):
    text = assert_as_marked(tmp_path, FAULTS["a coefficient that no optimizer holds"])
    assert "`rate` (made at train.py:19)" in text
    text = assert_as_marked(tmp_path, FAULTS["zeroed between two terms"])
    assert "backward pass at train.py:21, before the step at train.py:24" in text
    text = assert_as_marked(tmp_path, FAULTS["a guard that raises"])
    assert "died at train.py:21, of ValueError: the loss is NaN" in text
