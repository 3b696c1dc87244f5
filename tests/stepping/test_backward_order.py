"""A BatchNorm that is used several times moves its running statistics in plain Gluon's order."""

import pytest
from mxnet import gluon
from mxnet.gluon import nn

from tests.support import differential
from tests.support.differential import CLASSES, FEATURES, deep_mlp

pytestmark = pytest.mark.filterwarnings("ignore:To keep BatchNorm exact")

# Each takes the BatchNorm, and two arrays whose statistics differ.
USES = {
    "in a row": lambda F, norm, a, b: norm(F.tanh(norm(a)) + b),
    "side by side": lambda F, norm, a, b: norm(a) + F.tanh(norm(b)),
    "side by side, the later first": lambda F, norm, a, b: [norm(a), norm(b)][1] * norm(a + 1),
    "beside a row": lambda F, norm, a, b: norm(norm(a) + 2) + norm(b),
    "around a sampler": lambda F, norm, a, b: norm((c := norm(a)) + F.random.uniform_like(F.BlockGrad(c)) + b),
}


class Sharing(gluon.HybridBlock):
    def __init__(self, use):
        super().__init__()
        self.use, self.norm = use, nn.BatchNorm(momentum=0.5)
        self.first, self.second, self.rest = nn.Dense(FEATURES), nn.Dense(FEATURES), deep_mlp(nn.Dense(CLASSES))

    def hybrid_forward(self, F, x):
        return self.rest(self.use(F, self.norm, self.first(x) + 3, self.second(x) * 4))


@pytest.mark.parametrize("strategy", ["split", "recomputed"])
@pytest.mark.parametrize("mode", ["imperative", "hybrid"])
@pytest.mark.parametrize("use", USES)
def test_the_statistics_are_plain_gluons(use, mode, strategy):
    def step(s):
        s.step(s.loss(s.trained(lambda: Sharing(USES[use]))))

    differential.compare(step, mode, strategy)
