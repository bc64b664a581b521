"""Training on two ranks, each with half of a batch, against one process with all of it.

Processes are slow to start, so one pair runs every scenario. For each rank, to run only some:
`python -m tests.stacks.ranks RANK FOLDER [PART_OF_A_NAME ...]`.
"""

import copy
import gc
import json
import os
import sys
import traceback
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later, it would keep the group's threads alive at exit.
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import gradgrad as gg

SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def network(middle=nn.Tanh):
    return nn.Sequential(nn.Linear(2, 6), middle(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 1))


def slope(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def plain_penalty(model, x):
    x = x.detach().requires_grad_()
    return slope(model(x), x).square().sum(1).mean()


def plain_laplacian(model, x):
    x = x.detach().requires_grad_()
    first = slope(model(x), x)
    return sum(slope(first[:, i], x)[:, i] for i in range(2)).square().mean()


def fit(model, x):
    return (model(x) - 1).square().mean()


def fit_and_penalty(model, x):
    return fit(model, x) + plain_penalty(model, x)


def penalty(model, x):
    return gg.losses.gradient_penalty(model, x)


# Each loss through gradgrad, and as plain PyTorch writes it for the single process.
LOSSES = {
    "higher_order": (gg.higher_order()(plain_penalty), plain_penalty),
    "gradient_penalty": (penalty, plain_penalty),
    "grad": (lambda model, x: gg.grad(model)(x).square().sum(1).mean(), plain_penalty),
    "laplacian": (lambda model, x: gg.laplacian(model)(x).square().mean(), plain_laplacian),
    "fit_then_penalty": (lambda model, x: fit(model, x) + penalty(model, x), fit_and_penalty),
    "penalty_then_fit": (lambda model, x: penalty(model, x) + fit(model, x), fit_and_penalty),
}


class LossModule(nn.Module):
    def __init__(self, model, loss):
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, x):
        return self.loss(self.model, x)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def train(distribute, reference, model=None, *, passes=1, before_step=None, **optimizer_options):
    """`distribute(model)` gives this rank's loss, and what to accumulate gradients under."""
    model = model or network()
    alone = copy.deepcopy(model)
    loss, accumulating = distribute(model)
    optimizers = [
        torch.optim.SGD(m.parameters(), 0.3, momentum=0.5, **optimizer_options)
        for m in (model, alone)
    ]
    for _ in range(4):
        for remaining in reversed(range(passes)):
            x = torch.randn(12, 2)
            with accumulating() if remaining else nullcontext():
                loss(x.chunk(2)[dist.get_rank()]).backward()
            reference(alone, x).backward()
        if before_step:
            before_step()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    found = {name: whole(tensor) for name, tensor in model.state_dict().items()}
    torch.testing.assert_close(found, dict(alone.state_dict()), rtol=1e-9, atol=1e-10)


def wrapper_inside(loss, transform=lambda f: f, **options):
    def distribute(model):
        wrapped = DDP(model, **options)
        return transform(lambda x: loss(wrapped, x)), wrapped.no_sync

    return distribute


def wrapper_outside(loss, transform=lambda f: f, **options):
    def distribute(model):
        wrapped = DDP(transform(LossModule(model, loss)), **options)
        return wrapped, wrapped.no_sync

    return distribute


compiled = partial(gg.compile, strict=True)

POSITIONS = {
    "inside_eager": wrapper_inside,
    "inside_compiled": partial(wrapper_inside, transform=compiled),
    "around_eager": wrapper_outside,
    "around_compiled": partial(wrapper_outside, transform=compiled),
}

for position, place in POSITIONS.items():
    for name, (ours, plain) in LOSSES.items():
        SCENARIOS[f"{position}-{name}"] = partial(train, place(ours), plain)
    SCENARIOS[f"{position}-no_sync"] = partial(train, place(penalty), plain_penalty, passes=3)
    for option in ("static_graph", "find_unused_parameters", "gradient_as_bucket_view"):
        for name in ("gradient_penalty", "penalty_then_fit"):
            ours, plain = LOSSES[name]
            SCENARIOS[f"{position}-{option}-{name}"] = partial(
                train, place(ours, **{option: True}), plain
            )


@scenario
def compiled_wrapper_around_a_loss():
    def distribute(model):
        wrapped = DDP(LossModule(model, plain_penalty))
        return compiled(wrapped), wrapped.no_sync

    train(distribute, plain_penalty, passes=2)


@scenario
def wrapper_as_an_argument_of_a_compiled_function():
    loss = compiled(plain_penalty)
    for _ in range(2):
        train(wrapper_inside(loss), plain_penalty)


@scenario
def wrapper_under_torch_func():
    @gg.higher_order()
    def loss(model, x):
        return torch.func.grad(lambda x: model(x).sum())(x).square().sum(1).mean()

    train(wrapper_inside(loss), plain_penalty)


class WithSpareHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.spare = network(), nn.Linear(2, 2)

    def forward(self, x):
        return self.used(x)


@scenario
def unused_parameters_keep_no_gradient_where_the_wrapper_looks_for_them():
    for ours, plain in (LOSSES["gradient_penalty"], LOSSES["penalty_then_fit"]):
        place = wrapper_inside(ours, find_unused_parameters=True)
        train(place, plain, WithSpareHead(), weight_decay=0.1)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        *first, last = self
        return checkpoint(last, nn.Sequential(*first)(x), use_reentrant=True)


@scenario
def a_reentrant_pass_does_not_end_the_step():
    def loss(model, x):
        gg.grad(model)(x)
        return fit(model, x)

    train(wrapper_inside(loss), fit, Checkpointed(*network()))


@scenario
def one_rank_evaluates_alone():
    def distribute(model):
        wrapped = DDP(model)
        loss = compiled(lambda x: penalty(wrapped, x))

        def evaluate_then_train(x):
            if dist.get_rank() == 0:
                with torch.no_grad():
                    gg.laplacian(wrapped)(x), loss(x)
            return loss(x)

        return evaluate_then_train, wrapped.no_sync

    train(distribute, plain_penalty)


@scenario
def buffers_come_from_the_first_rank_however_each_rank_runs():
    model = network(partial(nn.BatchNorm1d, 6)).eval()

    def distribute(model):
        wrapped = DDP(model)
        model[1].running_mean += dist.get_rank()
        backend = ("auto", "eager")[dist.get_rank()]
        return compiled(lambda x: fit_and_penalty(wrapped, x), backend=backend), wrapped.no_sync

    train(distribute, fit_and_penalty, model)


@scenario
def static_graph_refuses_to_start_without_synchronising():
    wrapped = DDP(network(), static_graph=True)
    with wrapped.no_sync(), pytest.raises(gg.errors.DerivativeError, match="static_graph"):
        penalty(wrapped, torch.randn(4, 2))


@scenario
def a_wrapper_with_other_insides_runs_eagerly():
    with mock.patch("gradgrad._torch.parallel.can_be_split", return_value=False):
        train(wrapper_inside(penalty, gg.compile), plain_penalty)


def train_with_sync_batch_norm(transform):
    def distribute(model):
        wrapped = DDP(model)
        # PyTorch lets this layer run only on accelerators. Its twin needs none.
        model[1].__class__, model[1].process_group = nn.SyncBatchNorm, None
        return partial(transform(fit_and_penalty), wrapped), wrapped.no_sync

    with mock.patch("torch._C._get_privateuse1_backend_name", return_value="cpu"):
        train(distribute, fit_and_penalty, network(partial(nn.BatchNorm1d, 6)))


@scenario
def sync_batch_norm():
    train_with_sync_batch_norm(gg.higher_order())


@scenario
def sync_batch_norm_under_compile():
    train_with_sync_batch_norm(gg.compile)


def shard(module, layers=()):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2,))
    for part in (*layers, module):
        fully_shard(part, mesh=mesh)

    class Accumulating:
        def __enter__(self):
            module.set_requires_gradient_sync(False)

        def __exit__(self, *error):
            module.set_requires_gradient_sync(True)

    return Accumulating


def shards_inside(loss, layers=slice(0, None, 2), transform=lambda f: f):
    return lambda model: (transform(lambda x: loss(model, x)), shard(model, model[layers]))


def shards_outside(loss, layers=slice(0), transform=lambda f: f):
    def distribute(model):
        module = transform(LossModule(model, loss))
        return module, shard(module, model[layers])

    return distribute


for name, (ours, plain) in LOSSES.items():
    SCENARIOS[f"sharded_layers-{name}"] = partial(train, shards_inside(ours), plain)
for name, distribute in {
    "sharded_model": shards_inside(penalty, slice(0)),
    "sharded_loss": shards_outside(penalty),
    "sharded_loss_and_layers": shards_outside(penalty, slice(0, 3, 2)),
    "sharded_compiled_loss": shards_outside(penalty, transform=compiled),
}.items():
    SCENARIOS[name] = partial(train, distribute, plain_penalty)
SCENARIOS["sharded_layers-no_sync"] = partial(
    train, shards_inside(penalty), plain_penalty, passes=2
)


@scenario
def sharded_layers_inside_compile():
    train(shards_inside(penalty, transform=gg.compile), plain_penalty)


def in_a_block(distribute, reference):
    """The wrapper is made inside the block too, as it is under `python -m gradgrad run`."""
    with gg.compiling():
        train(distribute, gg.compile(reference, backend="eager"))


for name, distribute in {
    "wrapper_inside": wrapper_inside(plain_penalty),
    "wrapper_outside": wrapper_outside(plain_penalty),
    "unused_parameters": wrapper_outside(plain_penalty, find_unused_parameters=True),
    "shards_inside": shards_inside(plain_penalty),
    "shards_outside": shards_outside(plain_penalty),
    "shards_and_an_operator": shards_inside(penalty),
}.items():
    SCENARIOS[f"compiling-{name}"] = partial(in_a_block, distribute, plain_penalty)


@scenario
def shards_are_freed_after_a_step_or_an_evaluation():
    model, x = network(), torch.randn(4, 2)
    shard(model, model[::2])

    def all_sharded():
        return all(hasattr(parameter, "full_tensor") for parameter in model.parameters())

    penalty(model, x).backward()
    assert all_sharded()
    with torch.no_grad():
        penalty(model, x)
    assert all_sharded()
    penalty(model, x)
    assert not all_sharded()
    model[0].reshard()
    assert all_sharded()


@scenario
def shards_gathered_before_an_optimizer_step_are_not_reused():
    model = network()
    evaluate = partial(penalty, model, torch.ones(3, 2))
    train(shards_inside(penalty), plain_penalty, model, before_step=evaluate)


@scenario
def ranks_compile_at_once_into_one_cache():
    folder = Path(os.environ["GRADGRAD_CACHE_DIR"])
    before = set(folder.iterdir())
    dist.barrier()
    for _ in range(2):
        train(wrapper_inside(plain_laplacian, compiled), plain_laplacian, network(nn.SiLU))
    dist.barrier()
    added = set(folder.iterdir()) - before
    assert added
    assert not [path for path in added if path.name.startswith("partial")]


def main(rank, folder, *chosen):
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(seconds=60), world_size=2, rank=int(rank)
    )
    outcomes = {}
    for name, run in SCENARIOS.items():
        if chosen and not any(word in name for word in chosen):
            continue
        torch.manual_seed(0)
        try:
            run()
            outcomes[name] = ""
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
        Path(folder, f"{rank}.json").write_text(json.dumps(outcomes))
    gc.collect()  # A model that outlived the group would free it with the GIL held, and could hang.
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
