"""Sound habits of whole scripts, each of which looks like a fault of the loop."""

import pytest

from tests.diagnose.scripts import assert_as_marked, cases, some_by_default

HABITS = cases("""
## accumulation
optimizer = Adam(net.parameters())
for step in range(99):
    (slope_loss(net) / 3).backward()
    if step % 3 == 2:
        optimizer.step(); optimizer.zero_grad(set_to_none=False)

## a GAN
generator = mlp(2, 2)
first, second = Adam(net.parameters()), Adam(generator.parameters())
for _ in range(99):
    for _ in range(2):
        first.zero_grad()
        net(generator(points())).mean().backward()
        slope_loss(net).backward()
        first.step()
        for w in net.parameters():
            w.data.clamp_(-1, 1)
    second.zero_grad(); net(generator(points())).mean().backward(); second.step()

## frozen layers
net[0].requires_grad_(False)
optimizer = Adam(net.parameters())
for _ in range(99):
    optimizer.zero_grad(); slope_loss(net).backward(); optimizer.step()

## a pretrained part that is left out of the optimizer
net.load_state_dict(mlp().state_dict())
optimizer = Adam(net[2].parameters())
for _ in range(99):
    optimizer.zero_grad(); slope_loss(net).backward(); optimizer.step()

## an average of the weights
average, optimizer = copy.deepcopy(net), Adam(net.parameters())
swa = torch.optim.swa_utils.AveragedModel(net)
for _ in range(99):
    x = points()
    optimizer.zero_grad()
    (slope_loss(net) + (net(x) * average(x)).mean()).backward()
    optimizer.step(); swa.update_parameters(net)
    for mean, w in zip(average.parameters(), net.parameters()):
        mean.data.lerp_(w.data, 0.1)

## a teacher that nothing declares constant
other, optimizer = mlp(), Adam(net.parameters())
for _ in range(99):
    x = points()
    u, target = net(x), other(x)
    loss = F.mse_loss(u, target) + (d(u, x) - d(target, x)).square().mean()
    optimizer.zero_grad(); loss.backward(); optimizer.step()

## a teacher of soft labels
net, other = mlp(2, 3), mlp(2, 3)
optimizer = Adam(net.parameters())
for _ in range(99):
    x = points()
    loss = F.kl_div(net(x).log_softmax(1), other(x).softmax(1), reduction="batchmean")
    optimizer.zero_grad(); (loss + slope_loss(lambda x: net(x)[:, :1])).backward(); optimizer.step()

## a teacher of slopes, by its name
teacher, optimizer = mlp(2, 2), Adam(net.parameters())
for _ in range(99):
    x = points()
    optimizer.zero_grad(); (d(net(x), x) - teacher(x)).square().mean().backward(); optimizer.step()

## a whole model in a reentrant checkpoint
optimizer = Adam(net.parameters())
for _ in range(99):
    optimizer.zero_grad()
    checkpoint(net, points(), use_reentrant=True).mean().backward()
    slope_loss(net).backward()
    optimizer.step()

## a judge in eval mode
judge, optimizer = mlp(1).eval(), Adam(net.parameters())
for _ in range(99):
    optimizer.zero_grad(); slope_loss(lambda x: judge(net(x))).backward(); optimizer.step()

## fast weights
optimizer = Adam(net.parameters())
for _ in range(99):
    weights = dict(net.named_parameters())
    slopes = torch.autograd.grad(net(points()).mean(), [*weights.values()], create_graph=True)
    fast = {name: w - 0.1 * g for (name, w), g in zip(weights.items(), slopes)}
    optimizer.zero_grad()
    torch.func.functional_call(net, fast, points()).square().mean().backward()
    optimizer.step()

## first-order MAML on a copy
optimizer = Adam(net.parameters())
for _ in range(9):
    learner = copy.deepcopy(net)
    inner = SGD(learner.parameters(), 0.1)
    inner.zero_grad(); slope_loss(learner).backward(); inner.step()
    inner.zero_grad(); slope_loss(learner).backward()
    for w, fast in zip(net.parameters(), learner.parameters()):
        w.grad = fast.grad
    optimizer.step()

## Reptile
for _ in range(9):
    learner = mlp()
    learner.load_state_dict(net.state_dict())
    inner = SGD(learner.parameters(), 0.1)
    slope_loss(learner).backward(); inner.step()
    for w, fast in zip(net.parameters(), learner.parameters()):
        w.data += 0.1 * (fast.data - w.data)

## an attack by backward
optimizer = Adam(net.parameters())
for _ in range(99):
    x = points()
    net(x).mean().backward()
    moved = x + 0.1 * x.grad.sign()
    optimizer.zero_grad(); net(moved).mean().backward(); optimizer.step()

## weights that are perturbed between two passes
optimizer = Adam(net.parameters())
for _ in range(99):
    slope_loss(net).backward()
    before = net[0].weight.data.clone()
    net[0].weight.data.add_(0.1 * net[0].weight.grad)
    slope_loss(net).backward()
    net[0].weight.data = before
    optimizer.step(); net.zero_grad()

## terms weighed by their gradients
optimizer = Adam(net.parameters())
for _ in range(99):
    terms, sizes = [slope_loss(net), net(points()).square().mean()], []
    for term in terms:
        optimizer.zero_grad(); term.backward(retain_graph=True)
        sizes.append(net[0].weight.grad.abs().numpy().mean())
    optimizer.zero_grad(); (terms[0] + sizes[0] / sizes[1] * terms[1]).backward(); optimizer.step()

## a pass to warm up, and a scale from the first output
optimizer = Adam(net.parameters())
scale = np.abs(net(points()).detach().numpy()).max()
slope_loss(net).backward()
for _ in range(99):
    optimizer.zero_grad(); (slope_loss(net) / scale).backward(); optimizer.step()

## points chosen in NumPy, and a log
optimizer, log = Adam(net.parameters()), []
for _ in range(99):
    pool = np.random.rand(20, 2)
    errors = net(torch.tensor(pool).float()).detach().numpy()[:, 0]
    log.append(errors.mean())
    x = torch.tensor(pool[np.argsort(errors)[:6]], dtype=torch.float32, requires_grad=True)
    loss = 0.5 * d(net(x), x).square().mean()
    log.append(float(loss))
    optimizer.zero_grad(); loss.backward(); optimizer.step()

## boundary points and targets that require grad
end, value = torch.zeros(2, requires_grad=True), torch.rand(6, 1, requires_grad=True)
optimizer = Adam(net.parameters())
for _ in range(99):
    loss = torch.zeros((), requires_grad=True) + slope_loss(net) + (net(end) - value).std()
    optimizer.zero_grad(); loss.backward(); optimizer.step()

## an input that is trained
x = points()
optimizer = Adam([x])
for _ in range(99):
    optimizer.zero_grad(); d(net(x), x).square().mean().backward(); optimizer.step()

## a backward pass in two stages
optimizer = Adam(net.parameters())
for _ in range(99):
    term = slope_loss(net)
    leaf = term.detach().requires_grad_()
    optimizer.zero_grad(); leaf.log().backward(); term.backward(leaf.grad); optimizer.step()

## Adam and then L-BFGS
first, second, x = Adam(net.parameters()), LBFGS(net.parameters(), max_iter=4), points()
def closure():
    net.zero_grad()
    loss = d(net(x), x).sin().mean()
    loss.backward()
    return loss
for optimizer in (first, first, second, second):
    optimizer.step(closure)

## a closure that gradgrad's optimizer clears
optimizer, x = gg.optim.LBFGS(net.parameters(), max_iter=3), points()
def closure():
    loss = d(net(x), x).sin().mean()
    loss.backward()
    return loss
for _ in range(99):
    optimizer.step(closure)

## an update by autograd.grad
for _ in range(99):
    for w, g in zip(net.parameters(), torch.autograd.grad(slope_loss(net), [*net.parameters()])):
        w.data -= 0.01 * g

## a scaler's first overflows
optimizer, scaler = Adam(net.parameters()), torch.amp.GradScaler("cpu", init_scale=2.0**20)
for _ in range(99):
    with torch.autocast("cpu", torch.float16):
        loss = slope_loss(net)
    optimizer.zero_grad(); scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update()

## a bad batch that is skipped
optimizer = Adam(net.parameters())
for step in range(99):
    optimizer.zero_grad(); (slope_loss(net) * (step != 1)).sqrt().backward()
    if nn.utils.clip_grad_norm_(net.parameters(), 1.0).isfinite():
        optimizer.step()

## a NaN in the gradient of the points
net = mlp(1)
optimizer = Adam(net.parameters())
for _ in range(99):
    x = points()
    r = (x[:, None] - x[None]).norm(dim=2, keepdim=True)
    optimizer.zero_grad()
    d(net(r)[..., 0] * (1 - torch.eye(6)), x).square().mean().backward(); optimizer.step()

## anomaly detection
torch.autograd.set_detect_anomaly(True)
optimizer = Adam(net.parameters())
for _ in range(99):
    optimizer.zero_grad(); slope_loss(net).backward(); optimizer.step()

## a critic of images that scores each pixel
critic = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.Tanh(), nn.Conv2d(2, 1, 1))
optimizer = Adam(critic.parameters())
for _ in range(99):
    x = torch.rand(2, 1, 6, 6, requires_grad=True)
    optimizer.zero_grad(); d(critic(x), x).square().mean().backward(); optimizer.step()
""")


@pytest.mark.parametrize("name", some_by_default(HABITS))
def test_habit(name, tmp_path):
    text = assert_as_marked(tmp_path, HABITS[name])
    assert text.startswith("gg.check: no findings") and "agrees with float64" in text, text
    assert "could not confirm" not in text


def test_the_report_lists_each_loss_with_its_order_and_its_weights(tmp_path):
    script = """
        rate = nn.Parameter(torch.tensor(1.0))
        optimizer = Adam([rate, *net.parameters()])
        for _ in range(99):
            optimizer.zero_grad()
            net(x := points()).square().mean().backward()
            residual = (rate * d(d(net(x), x), x)).square().mean()
            residual.backward()
            gg.partials(net, "x t -> u", "u + u_xxx")(x)[0].square().mean().backward()
            optimizer.step()
    """
    text = assert_as_marked(tmp_path, script)
    assert (
        "The loss at train.py:24 holds no derivative. The gradient of 17 weights in `net` " in text
    )
    assert (
        "The loss at train.py:25, trained at line 26, holds derivatives of order 2. The gradient "
        "of 17 weights in `net.0`, `net.2.weight` and `rate` agrees" in text
    )
    assert "The loss at train.py:27 holds derivatives of order 3." in text


def test_a_script_without_a_derivative_is_told_so(tmp_path):
    script = """
        optimizer = Adam(net.parameters())
        for _ in range(9):
            optimizer.zero_grad(); net(points()).mean().backward(); optimizer.step()
    """
    text = assert_as_marked(tmp_path, script)
    assert text.startswith("gg.check: no loss with a derivative") and "no findings" not in text


@pytest.mark.parametrize("keeps_graph", [False, True])
def test_a_script_that_ends_in_a_derivative(keeps_graph, tmp_path):
    script = f"""
        x = points()
        torch.autograd.grad(d(net(x), x).sum(), x, create_graph={keeps_graph})
    """
    text = assert_as_marked(tmp_path, script)
    assert text.startswith("gg.check: no findings")
    assert "The derivative at train.py:21 is of order 2. The gradient of 16 weights" in text


def test_gauss_newton_takes_its_steps_if_they_are_asked_for(tmp_path):
    script = """
        x, optimizer = points(), gg.optim.GaussNewton(net.parameters(), max_iter=1)
        for _ in range(99):
            optimizer.step(lambda: gg.grad(net)(x) - x.detach())
    """
    text = assert_as_marked(tmp_path, script, steps=2)
    assert "agrees with float64" in text and "and 2 steps" in text


def test_a_weight_that_is_taken_for_a_constant_gets_a_note(tmp_path):
    text = assert_as_marked(tmp_path, HABITS["a teacher that nothing declares constant"])
    assert "Nothing updates `other`" in text
