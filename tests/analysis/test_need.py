"""However a collected graph gets to a backward pass or out of sight, collecting it is not reported."""

import pytest
from analysis_support import check

PROGRAM = """
import collections, copy, functools, itertools, math, operator, random, statistics, threading, types
import einops, numpy as np, torch

class Holder:
    def total(self):
        return sum(self.terms)
    def __iter__(self):
        return iter(self.terms)
    def __add__(self, number):
        return sum(self.terms) + number

def play(episodes, other, name):
    policy, kept = torch.nn.Linear(4, 2), []
    for episode in episodes:
        kept.append(policy(episode))
    {use}
"""
USES = [
    "torch.stack(kept).sum().backward()",
    "sum(kept).backward()",
    "functools.reduce(operator.add, kept).backward()",
    "functools.reduce(torch.add, kept).backward()",
    "torch.autograd.backward(kept)",
    "np.sum(kept).backward()",
    "np.mean(kept).backward()",
    "torch.cat(list(itertools.chain(kept))).sum().backward()",
    "torch.cat(list(itertools.chain.from_iterable([kept]))).sum().backward()",
    "sum(a * b for a, b in itertools.zip_longest(kept, other)).backward()",
    "sum(random.sample(kept, 4)).backward()",
    "sum(filter(None, kept)).backward()",
    "sum(map(torch.mean, kept)).backward()",
    "sum(map(lambda a, b: a * b, kept, other)).backward()",
    "max(kept).backward()",
    "max(kept, key=float).backward()",
    "sorted(kept, key=float)[0].backward()",
    "next(iter(kept)).backward()",
    "torch.nn.utils.rnn.pad_sequence(kept).sum().backward()",
    'einops.rearrange(kept, "a b -> b a").sum().backward()',
    "other.fit(kept)",
    "other.loss = sum(kept)",
    'other["loss"] = sum(kept)',
    "other.append(sum(kept))",
    "other.put(kept)",
    "setattr(other, name, kept)",
    "yield kept",
    'return {"terms": kept}',
    "return types.SimpleNamespace(terms=kept)",
    "return lambda: sum(kept)",
    "return functools.partial(other, kept)",
    "other(lambda: sum(kept))",
    "other.step(lambda: sum(kept).backward())",
    "threading.Thread(target=other, args=(kept,)).start()",
    "first, *rest = kept; sum(rest).backward()",
    "sum(dict(enumerate(kept)).values()).backward()",
    "sum(dict(zip(other, kept)).values()).backward()",
    "sum({i: each for i, each in enumerate(kept)}.values()).backward()",
    "torch.stack(kept).mul_(2).sum().backward()",
    "out = torch.zeros(4); out += sum(kept); out.sum().backward()",
    "out = torch.zeros(4); out[0] = sum(kept); out.sum().backward()",
    "out = torch.zeros(4); torch.add(out, sum(kept), out=out); out.sum().backward()",
    "out = torch.zeros(4); out.masked_scatter_(other, torch.cat(kept)); out.sum().backward()",
    "out = other.new_zeros(4); out[other.index] = torch.cat(kept); out.sum().backward()",
    "out = other.new_zeros(4).long().float(); out[0] += kept[0]; out.sum().backward()",
    "torch.distributions.Normal(torch.stack(kept), 1).cdf(other).sum().backward()",
    "torch.distributions.Normal(torch.stack(kept), 1).mean.sum().backward()",
    "torch.distributions.kl_divergence(torch.distributions.Normal(torch.stack(kept), 1), other).backward()",
    "torch.stack(kept).max(0).values.sum().backward()",
    "torch.max(torch.stack(kept), other).sum().backward()",
    "torch.stack(kept).logit().sum().backward()",
    "torch.stack(kept).type(other.dtype).sum().backward()",
    "(other and sum(kept)).backward()",
    "(sum(kept) if kept else other).backward()",
    "round(sum(kept)).backward()",
    "(sum(kept) % 2).backward()",
    "copy.copy(kept)[0].backward()",
    "collections.deque(kept).popleft().backward()",
    "[each.backward() for each in kept]",
    "torch.autograd.grad(kept, policy.parameters())",
    "torch.utils.checkpoint.checkpoint(other, *kept).backward()",
    "torch.jit.wait(torch.jit.fork(other, kept)).backward()",
    "statistics.mean(kept).backward()",
    "math.prod(kept).backward()",
    "np.array(kept, dtype=object).sum().backward()",
    "other.backward(sum(kept))",
    "other.scale(sum(kept)).backward()",
    'getattr(sum(kept), "backward")()',
    "backward = sum(kept).backward; backward()",
    'eval("sum(kept)").backward()',
    'locals()["kept"][0].backward()',
    "holder = Holder(); holder.terms = kept; holder.total().backward()",
    'holder = Holder(); holder.terms = kept; sum(vars(holder)["terms"]).backward()',
    'holder = Holder(); holder.terms = kept; sum(holder.__dict__["terms"]).backward()',
    "holder = Holder(); holder.terms = kept; sum(getattr(holder, name)).backward()",
    "holder = Holder(); holder.terms = kept; sum(holder).backward()",
    "holder = Holder(); holder.terms = kept; (holder + 1).backward()",
    "holder = Holder(); holder.terms = kept; sum(each for each in holder).backward()",
    "holder = Holder(); holder.terms = kept; sum(copy.copy(holder).terms).backward()",
    'table = {}; table.update(a=kept); sum(table["a"]).backward()',
    'table = {}; table[name] = kept; sum(table["a"]).backward()',
    'table = {"a": []}; table[name] = kept; sum(table["a"]).backward()',
    "table = [[]]; table[0] += kept; sum(table[0]).backward()",
    "both = [] + kept; both.reverse(); sum(both).backward()",
    "both = []; both[:] = kept; sum(both).backward()",
]


def test_with_no_use_it_is_reported():
    assert [finding.code for finding in check(PROGRAM.format(use="print(sum(kept))"))] == ["TML102"]


@pytest.mark.parametrize("use", USES)
def test_use(use):
    assert check(PROGRAM.format(use=use)) == ()


@pytest.mark.parametrize("use", [use for use in USES if "backward" in use])
def test_use_after_a_loop_over_a_loader(use):
    assert check(PROGRAM.replace("episodes", "loader").format(use=use)) == ()
