"""Optimizers whose parameters have moved, and objects that hold other objects.

Run as a program, this stores the fixture of the installed version's revision.
"""

import copy
import dataclasses
import functools
import itertools
import random
import tarfile
import tempfile
from collections import defaultdict, namedtuple
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from checkpoint_rig import Ledger, alone

from ranktide.checkpoints import CheckpointMismatch, Replicated
from ranktide.checkpoints.state import description
from ranktide.orchestrator import task
from ranktide.workers.training import diloco

FIXTURES = Path(__file__).parent / "fixtures"
SLOPES = {"a": 1.0, "b": 10.0, "c": 100.0}


def layers(order, wide=""):
    sizes = {name: 3 if name == wide else 2 for name in order}
    return torch.nn.ModuleDict({n: torch.nn.Linear(sizes[n], 1, bias=False) for n in order})


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.5, momentum=0.5)


def take_step(net, optimizer):
    optimizer.zero_grad()
    sum(SLOPES[name] * layer.weight.sum() for name, layer in net.items()).backward()
    optimizer.step()


def momenta(net, optimizer):
    return {n: optimizer.state[net[n].weight]["momentum_buffer"][0, 0].item() for n in net}


@pytest.fixture
def carry(tmp_path):
    def save_and_restore(saved, template):
        with alone(tmp_path, disk=False) as checkpoints:
            checkpoints.save(1, saved)
            assert checkpoints.restore(template) == 1

    return save_and_restore


class Holder:
    """It gives its attributes as they are, and assigns what it gets."""

    def __init__(self, **held):
        vars(self).update(held)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Delegator(Holder):
    def load_state_dict(self, state):
        for name, content in state.items():
            getattr(self, name).load_state_dict(content)


class Nester(Delegator):
    def state_dict(self):
        return {name: held.state_dict() for name, held in vars(self).items()}


class Copier(Nester):
    def state_dict(self):
        return copy.deepcopy(super().state_dict())


def groups(net):
    return [{"params": layer.parameters(), "lr": SLOPES[name]} for name, layer in net.items()]


LAYOUTS = {
    "module": (lambda net: net.parameters(), dict),
    "own names alone": (lambda net: net.named_parameters(), lambda net, opt: [opt]),
    "a group a layer": (groups, lambda net, opt: Replicated([opt, net])),
    "bare tensors": (
        lambda net: net.parameters(),
        lambda net, opt: {"opt": opt, **dict(net.named_parameters())},
    ),
    "assigned": (lambda net: net.parameters(), lambda **held: [Holder(**held)]),
    "delegated": (lambda net: net.parameters(), lambda **held: [Delegator(**held)]),
    "nested dicts": (lambda net: net.parameters(), lambda **held: [Nester(**held)]),
    "copied dicts": (lambda net: net.named_parameters(), lambda **held: [Copier(**held)]),
}


@pytest.mark.parametrize("wide", ["", "b"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_state_follows_its_parameter(carry, layout, wide):
    parameters, state = LAYOUTS[layout]
    old, net = layers("abc", wide), layers("cab", wide)
    saved, optimizer = sgd(parameters(old)), sgd(parameters(net))
    take_step(old, saved)
    for group in optimizer.param_groups:
        group["lr"] = 0
    carry(state(net=old, opt=saved), state(net=net, opt=optimizer))
    assert momenta(net, optimizer) == SLOPES
    rates = [100, 1, 10] if parameters is groups else [0.5]
    assert [group["lr"] for group in optimizer.param_groups] == rates
    if names := optimizer.param_groups[0].get("param_names"):
        assert names == ["c.weight", "a.weight", "b.weight"]


def test_wrappers_do_not_change_a_name(carry):
    old, net = layers("abc"), layers("bca")
    wrapped = torch.nn.ModuleDict({"_orig_mod": torch.nn.DataParallel(old)})
    saved, optimizer = sgd(wrapped.named_parameters()), sgd(net.named_parameters())
    take_step(old, saved)
    carry([saved], [optimizer])
    assert momenta(net, optimizer) == SLOPES


def test_equal_names_are_told_apart_by_their_modules(carry):
    def build(order):
        net = layers(order)
        optimizer = sgd(itertools.chain(*(layer.named_parameters() for layer in net.values())))
        return net, optimizer

    take_step(*(old := build("ab")))
    carry({**old[0], "opt": old[1]}, {**(new := build("ba"))[0], "opt": new[1]})
    assert momenta(*new) == {"a": 1, "b": 10}


def regrouped(net):
    first, *rest = net.values()
    return sgd([{"params": first.parameters()}, {"params": [layer.weight for layer in rest]}])


def scheduled(net):
    return torch.optim.lr_scheduler.StepLR(sgd(groups(net)), 1).optimizer


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (regrouped, "grouped otherwise"),
        (scheduled, "scheduler cannot follow"),
        (lambda net: torch.optim.LBFGS(net.parameters()), "LBFGS"),
        (lambda net: sgd([*net.parameters()][:1]), "parameter net/a.weight, but here net/c.weight"),
    ],
)
def test_what_cannot_follow_is_refused(carry, make, words):
    old, net = layers("abc"), layers("cab")
    with pytest.raises(CheckpointMismatch, match=f"opt: .*{words}"):
        carry({"net": old, "opt": make(old)}, {"net": net, "opt": make(net)})
    assert not torch.equal(net["a"].weight, old["a"].weight)


def stored_state(order):
    net = layers(order)
    return {"net": net, "plain": sgd(net.parameters()), "named": sgd(net.named_parameters())}


@pytest.mark.parametrize("revision", [1, 2])
@pytest.mark.parametrize("order", ["abc", "bca"])
def test_stored_optimizers(tmp_path, revision, order):
    with tarfile.open(FIXTURES / f"revision-{revision}-optimizers.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    state = stored_state(order)
    with alone(tmp_path / "disk") as checkpoints:
        if (revision, order) == (1, "bca"):
            with pytest.raises(CheckpointMismatch, match=r"plain: .* too old") as refusal:
                checkpoints.restore(state)
            assert "named:" not in str(refusal.value)
            return
        assert checkpoints.restore(state) == 1
    assert momenta(state["net"], state["plain"]) == momenta(state["net"], state["named"]) == SLOPES


def test_diloco_follows_names_too(tmp_path):
    @task
    def train(order, steps, folder):
        net = layers(order, wide="b")
        for layer in net.values():
            torch.nn.init.ones_(layer.weight)
        optimizer = sgd(net.parameters())
        state = [diloco(net, optimizer, every=2, overlap=2)]
        with alone(tmp_path / folder) as checkpoints:
            for _ in range(checkpoints.restore(state) or 0, steps):
                take_step(net, optimizer)
            checkpoints.save(steps, state)
        return {name: layer.weight.tolist() for name, layer in net.items()}

    train("abc", 5, "broken")
    assert train("cab", 9, "broken") == train("abc", 9, "calm")


Pair = namedtuple("Pair", "generator parameter")


def trainer(seed, kind=Holder):
    torch.manual_seed(seed)
    net = layers("abc")
    scale = torch.nn.Parameter(torch.rand(1))
    optimizer = torch.optim.Adam([*net.parameters(), scale])
    schedule = kind(after=torch.optim.lr_scheduler.StepLR(optimizer, 2))
    rest = Holder(pair=Pair(np.random.default_rng(seed), scale), counts=defaultdict(int))
    return kind(net=net, optimizer=optimizer, schedule=schedule, rest=rest)


def advance(held, steps):
    for _ in range(steps):
        held.optimizer.zero_grad()
        noise, scale = held.rest.pair.generator.random(), held.rest.pair.parameter
        sum((p * scale - noise).square().sum() for p in held.net.parameters()).backward()
        held.optimizer.step()
        held.schedule.after.step()
        held.rest.counts[noise] += 1
    return [p.tolist() for p in held.optimizer.param_groups[0]["params"]], held.rest.counts


@pytest.mark.parametrize("kind", [Holder, Delegator])
def test_held_objects_go_on_working(carry, kind):
    saved, template = trainer(1, kind), trainer(2, kind)
    net, generator = template.net, template.rest.pair.generator
    advance(saved, 3)
    carry([saved], [template])
    assert template.net is net and template.rest.pair.generator is generator
    assert advance(template, 3) == advance(saved, 3)


@pytest.mark.parametrize("kind", [Holder, Delegator])
def test_a_refusal_leaves_held_objects_as_they_were(carry, kind):
    saved, template = trainer(1, kind), trainer(2, kind)
    advance(saved, 3)
    with pytest.raises(CheckpointMismatch, match="1: it would be left with a dict"):
        carry([saved, Holder(late=layers("a"))], [template, lacking := Holder(late=None)])
    assert lacking.late is None
    assert advance(template, 3) == advance(trainer(2, kind), 3)


def test_a_pickled_value_refers_to_the_live_objects(carry):
    def build(order):
        net = layers(order)
        optimizer = sgd(net.parameters())
        control = SimpleNamespace(parts=[net, optimizer], cuts=len(order))
        return net, optimizer, Holder(control=control, optimizer=optimizer)

    *saved, holder = build("abc")
    take_step(*saved)
    holder.control.cuts = 7
    net, optimizer, template = build("abc")
    carry([holder], [template])
    assert template.control == SimpleNamespace(parts=[net, optimizer], cuts=7)
    assert torch.equal(net["b"].weight, saved[0]["b"].weight) and momenta(net, optimizer) == SLOPES
    with pytest.raises(CheckpointMismatch, match="pickled optimizer are in another order"):
        carry([holder], [build("cab")[2]])


def halve(optimizer):
    optimizer.param_groups[0]["lr"] /= 2


@dataclasses.dataclass(slots=True)
class Halver:
    optimizer: object

    def __call__(self):
        halve(self.optimizer)


@pytest.mark.parametrize("made_later", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda optimizer: lambda: halve(optimizer),
        lambda optimizer: functools.partial(halve, optimizer),
        lambda optimizer: Halver(optimizer).__call__,
        Halver,
    ],
    ids=["closure", "partial", "method", "slots"],
)
def test_a_pickled_callable_steers_the_live_optimizer(carry, make, made_later):
    def build(order, later=False):
        optimizer = sgd((net := layers(order)).parameters())
        return [net, optimizer, Holder(cut=None if later else make(optimizer))]

    carry(build("abc"), template := build("cab", made_later))
    template[2].cut()
    assert template[1].param_groups[0]["lr"] == 0.25


def test_a_closure_brings_back_an_object_that_only_it_holds(carry):
    def build(seed):
        generator = random.Random(seed)
        return generator, Holder(draw=lambda: generator.random())

    generator, holder = build(2)
    carry([build(1)[1]], [holder])
    expected = random.Random(1)
    assert [holder.draw(), generator.random()] == [expected.random(), expected.random()]


class Extra(torch.nn.Linear):
    def __init__(self, make, seed):
        super().__init__(1, 1)
        self.extra = make(self, seed)

    def get_extra_state(self):
        return {"extra": self.extra}

    def set_extra_state(self, state):
        self.extra = state["extra"]


@pytest.mark.parametrize("kind", [Holder, SimpleNamespace])
def test_objects_in_a_modules_extra_state_go_on_working(carry, kind):
    saved, net = (Extra(lambda own, n: kind(n=n, weight=own.weight), seed) for seed in (1, 2))
    carry([saved], [net])
    assert type(net.extra) is kind and net.extra.n == 1 and net.extra.weight is net.weight
    assert torch.equal(net.weight, saved.weight)


class Wrapping(Holder, torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.param_groups = inner, inner.param_groups

    def state_dict(self):
        return {"inner": self.inner}


def test_an_optimizer_gets_back_the_optimizer_that_it_wraps(carry):
    old, net = layers("abc"), layers("cab")
    take_step(old, saved := sgd(old.parameters()))
    carry([old, Wrapping(saved)], [net, wrapping := Wrapping(sgd(net.parameters()))])
    assert momenta(net, wrapping.inner) == SLOPES


def test_a_bare_state_dict_with_names_in_another_order_is_refused(carry):
    saved, same, moved = (sgd(layers(o).named_parameters()) for o in ("abc", "abc", "cab"))
    carry({"opt": saved.state_dict()}, {"opt": same.state_dict()})
    with pytest.raises(CheckpointMismatch, match="opt: its parameters are in another order"):
        carry({"opt": saved.state_dict()}, {"opt": moved.state_dict()})


def test_held_merged_state_and_global_generators(tmp_path):
    ledger = Ledger()
    with alone(tmp_path) as checkpoints:
        checkpoints.save(1, [Holder(ledger=Ledger([4]), draws=[random, np.random])])
        expected = random.random(), np.random.random()
        checkpoints.restore([holder := Holder(ledger=ledger, draws=[random, np.random])])
    assert holder.ledger is ledger and ledger.items.tolist() == [4]
    assert tuple(module.random() for module in holder.draws) == expected


def test_an_object_of_another_kind_or_one_that_holds_itself_is_named(carry):
    parameters = [*layers("a").parameters()]
    with pytest.raises(CheckpointMismatch, match="0/opt: saved as SGD, but here Adam"):
        carry([Holder(opt=sgd(parameters))], [Holder(opt=torch.optim.Adam(parameters))])
    loop = Holder()
    loop.inner = Holder(outer=loop)
    with pytest.raises(TypeError, match="0/inner/outer holds itself"):
        carry([loop], [])


if __name__ == "__main__":
    fixture = FIXTURES / f"revision-{getattr(description, 'REVISION', 1)}-optimizers.tar.gz"
    stored = stored_state("abc")
    for key in "plain", "named":
        take_step(stored["net"], stored[key])
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(fixture, "x:gz") as tar:
        with alone(Path(scratch, "disk")) as writer:
            writer.save(1, stored)
        tar.add(Path(scratch, "disk"), "disk")
