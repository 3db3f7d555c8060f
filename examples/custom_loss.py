"""Two losses of your own, trained through `gradcache.step` on noisy views of random points.

Hard-negative mining is a mean over anchors, so it subclasses `ContrastiveLoss` and gets linear
memory. VICReg is not, so it is a plain function. Prints how often a new view finds its partner.
"""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import gradcache
from gradcache.losses import ContrastiveLoss, Pairs, masked_logsumexp, masked_mean

SIGNAL, NOISE = 8, 24  # Features that two views share, and features that they do not.


class HardNegatives(ContrastiveLoss):
    """InfoNCE against each anchor's `count` most similar negatives in the whole batch."""

    count = 32

    def anchor_loss(self, scores: Tensor, pairs: Pairs) -> Tensor:
        ranked = scores.detach().masked_fill(~pairs.negative, -torch.inf)
        hardest = ranked.topk(min(self.count, scores.shape[1])).indices
        mined = torch.zeros_like(pairs.negative).scatter(1, hardest, True) & pairs.negative
        logits = scores / self.temperature
        return masked_logsumexp(logits, mined | pairs.positive) - masked_mean(
            logits, pairs.positive
        )


def vicreg(a: Tensor, b: Tensor) -> Tensor:
    """Invariance, variance and covariance terms (Bardes et al., 2022), weighted 25, 25 and 1."""
    loss = 25 * F.mse_loss(a, b)
    for view in (a, b):
        covariance = view.T.cov()
        variance = covariance.diagonal()
        loss = loss + 25 * (1 - (variance + 1e-4).sqrt()).relu().mean() / 2
        loss = loss + (covariance - variance.diag()).square().sum() / len(variance)
    return loss


def draw_views(rows: int) -> list[Tensor]:
    signal = torch.randn(rows, SIGNAL)
    return [torch.cat([signal, torch.randn(rows, NOISE)], dim=1) for _ in range(2)]


@torch.no_grad()
def recall(encoder: nn.Module, views: list[Tensor]) -> float:
    a, b = (F.normalize(encoder(view)) for view in views)
    return ((a @ b.T).argmax(1) == torch.arange(len(a))).float().mean().item()


def train(
    loss_fn: Callable[..., Tensor], steps: int, batch: int, micro_batch: int
) -> tuple[float, float]:
    """Recall on held-out pairs, before and after."""
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Linear(SIGNAL + NOISE, 64), nn.GELU(), nn.Linear(64, SIGNAL))
    trained = nn.ModuleList([encoder, loss_fn]) if isinstance(loss_fn, nn.Module) else encoder
    optimizer = torch.optim.Adam(trained.parameters(), lr=1e-2)
    held_out = draw_views(1000)
    before = recall(encoder, held_out)
    for _ in range(steps):
        optimizer.zero_grad()
        streams = [gradcache.split(view, micro_batch) for view in draw_views(batch)]
        gradcache.step((encoder, encoder), streams, loss_fn)
        optimizer.step()
    return before, recall(encoder, held_out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--batch", type=int, default=512)
    parser.add_argument("--micro-batch", type=int, default=128)
    args = parser.parse_args()
    if min(args.steps, args.micro_batch) < 1 or args.batch < 2:
        parser.error("--steps and --micro-batch must be at least 1, and --batch at least 2")

    losses: dict[str, Callable[..., Tensor]] = {
        "Hard negatives": HardNegatives(0.1, learnable=True),
        "VICReg": vicreg,
    }
    for name, loss_fn in losses.items():
        before, after = train(loss_fn, args.steps, args.batch, args.micro_batch)
        print(f"{name}: recall@1 {before:.1%} -> {after:.1%}")


if __name__ == "__main__":
    main()
