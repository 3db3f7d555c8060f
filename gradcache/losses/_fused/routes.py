"""Which implementation computes a block's log-sum-exps."""

from typing import Protocol

from gradcache.losses._fused import softmax
from gradcache.losses._fused.block import Block, Sides


class Route(Protocol):
    """The two functions of `softmax`, which defines them."""

    def logsumexps(self, block: Block) -> Sides: ...

    def weighted_sums(self, block: Block, lse: Sides, weights: Sides) -> Sides: ...


def choose(block: Block) -> Route:
    return softmax
