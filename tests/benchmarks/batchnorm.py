"""Exact BatchNorm: plain networks, awkward models, and a network for volumes."""

import statistics
import tempfile
import warnings
from functools import partial
from unittest import mock

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradcache
from gradcache._memory.store import OffloadStore
from tests.benchmarks import rivals
from tests.benchmarks.engine import LATENT, SAMPLE
from tests.benchmarks.harness import DEVICE, markdown
from tests.support.measure import MIB, interleaved, peak_bytes, seconds
from tests.support.reference import Apply

LOSS = gradcache.losses.NTXentLoss()


def two_views(model, batch):
    """Neighbouring rows are the two views of one sample."""
    return model(batch.to(DEVICE)).unflatten(0, (-1, 2)).unbind(1)


def from_no_gradient(model, run):
    def fresh():
        model.zero_grad()
        run()

    return fresh


def thread_counts():
    """One thread and then all, on a CPU."""
    most = torch.get_num_threads()
    try:
        for count in sorted({1, most}) if DEVICE.type == "cpu" else [most]:
            torch.set_num_threads(count)
            yield count
    finally:
        torch.set_num_threads(most)


def lines(name, model, methods, floor, rounds):
    """For each number of threads: the first method's time, and the others' as multiples of it.

    The last cell is the peak of the last method, as a multiple of that of `floor`.
    """
    methods = {key: from_no_gradient(model, run) for key, run in methods.items()}
    peaks = []
    for run in (list(methods.values())[-1], floor):
        model.zero_grad()
        peaks.append(peak_bytes(run, DEVICE))
    for count in thread_counts():
        first, *others = interleaved(methods, rounds, DEVICE).values()
        ratios = [statistics.median(a / b for a, b in zip(t, first, strict=True)) for t in others]
        cells = [f"{value:.2f}" for value in (*ratios, peaks[0] / peaks[1])]
        yield [name, str(count), f"{1e3 * statistics.median(first):.0f}", *cells]


def ours(model, batches, forward, directory):
    step = partial(gradcache.step, model, batches, LOSS, forward=forward)
    return {"gradcache": step, "With files": partial(step, offload=directory)}


def resnets(rounds):
    import torchvision

    def measure(depth, side, directory):
        model = torchvision.models.get_model(f"resnet{depth}", num_classes=128).to(DEVICE)
        whole, encode = torch.randn(32, 3, side, side), partial(two_views, model)
        methods = {
            "Full": lambda: LOSS(*encode(whole)).backward(),
            "Accumulation": partial(rivals.accumulate, encode, whole.split(2), LOSS),
            **ours(model, gradcache.split(whole, 2), two_views, directory),
        }
        two = lambda: LOSS(*encode(whole[:2].clone())).backward()  # noqa: E731
        return lines(f"ResNet-{depth}, {side} px", model, methods, two, rounds)

    with tempfile.TemporaryDirectory() as directory:
        found = [*measure(18, 128, directory), *measure(50, 96, directory)]
    header = ["Network", "Threads", "Full batch (ms)", "Accumulation", "gradcache", "With files"]
    return markdown([*header, "Peak with files"], found)


def with_a_feature_hook():
    import torchvision

    model, features = torchvision.models.resnet18(num_classes=128), {}
    model.layer3.register_forward_hook(lambda module, args, output: features.update(last=output))

    def forward(model, images):
        latents = model(images.to(DEVICE)) + features.pop("last").mean((2, 3))[:, :128]
        return latents.unflatten(0, (-1, 2)).unbind(1)

    return model, torch.randn(32, 3, 128, 128).split(2), forward


def with_augmentation():
    import torchvision
    from torchvision.transforms import v2

    augment = v2.Compose([v2.RandomResizedCrop(128), v2.RandomHorizontalFlip()])
    model, batches = torchvision.models.resnet18(num_classes=128), torch.randn(32, 3, 128, 128)
    return model, batches.split(2), lambda model, x: two_views(model, augment(x.to(DEVICE)))


class Swish(torch.autograd.Function):
    """As EfficientNet-PyTorch has it."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        gate = x.sigmoid()
        return grad * gate * (1 + x * (1 - gate))


def with_custom_functions():
    import torchvision

    model = torchvision.models.resnet18(num_classes=128)
    for module in [each for each in model.modules() if hasattr(each, "relu")]:
        module.relu = Apply(lambda _, x: Swish.apply(x))
    return model, torch.randn(32, 3, 128, 128).split(2), two_views


def with_checkpoints(reentrant):
    import torchvision

    model = torchvision.models.resnet18(num_classes=128)
    for name in ("layer1", "layer2", "layer3", "layer4"):
        call = lambda m, x: checkpoint(m.layer, x, use_reentrant=reentrant)  # noqa: E731
        setattr(model, name, Apply(call, layer=getattr(model, name)))
    return model, torch.randn(32, 3, 128, 128).split(2), two_views


class GIN(nn.Module):
    """The size that is usual for molecules: five layers of width 300."""

    def __init__(self):
        from torch_geometric.nn import GINConv

        super().__init__()
        self.embed = nn.Linear(9, 300)
        layers = (
            nn.Sequential(nn.Linear(300, 600), nn.BatchNorm1d(600), nn.ReLU(), nn.Linear(600, 300))
            for _ in range(5)
        )
        self.convs = nn.ModuleList(map(GINConv, layers))
        self.norms = nn.ModuleList(nn.BatchNorm1d(300) for _ in range(5))

    def forward(self, graphs):
        from torch_geometric.nn import global_mean_pool

        x = self.embed(graphs.x)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = norm(conv(x, graphs.edge_index)).relu()
        return global_mean_pool(x, graphs.batch)


def on_graphs():
    from torch_geometric.data import Batch, Data

    def graph(nodes):
        return Data(x=torch.randn(nodes, 9), edge_index=torch.randint(nodes, (2, 2 * nodes)))

    sizes = torch.randint(15, 36, (16, 32)).tolist()
    return GIN(), [Batch.from_data_list(list(map(graph, row))) for row in sizes], two_views


def awkward_models(rounds):
    def measure(name, model, batches, forward, directory):
        encode = partial(forward, model.to(DEVICE))
        bare = partial(rivals.two_pass, encode, batches, LOSS)
        methods = {"Bare": bare, **ours(model, batches, forward, directory)}
        return lines(name, model, methods, bare, rounds)

    cases = {
        "ResNet-18 with a feature hook": with_a_feature_hook,
        "ResNet-18 with augmentation": with_augmentation,
        "ResNet-18 with custom autograd functions": with_custom_functions,
        "ResNet-18 with checkpointing": partial(with_checkpoints, False),
        "ResNet-18 with reentrant checkpointing": partial(with_checkpoints, True),
        "GIN": on_graphs,
    }
    with tempfile.TemporaryDirectory() as directory:
        found = [line for name in cases for line in measure(name, *cases[name](), directory)]
    header = ["Model", "Threads", "Bare two passes (ms)", "gradcache", "With files"]
    return markdown([*header, "Peak with files"], found)


def densenet(rounds, count=32):
    """Each method runs once under the memory profiler, and `rounds` times without it."""
    from monai.networks.nets import DenseNet121

    model = DenseNet121(spatial_dims=3, in_channels=1, out_channels=LATENT).to(DEVICE)
    volumes, targets = torch.randn(count, 1, *SAMPLE), torch.randn(count, LATENT, device=DEVICE)
    loss_fn, stored = gradcache.losses.CLIPLoss().to(DEVICE), []

    def step(directory):
        batches, loss = gradcache.split(volumes, 2), lambda z: loss_fn(z, targets)
        with mock.patch.object(OffloadStore, "expect", stored.append), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Exact BatchNorm will keep")
            gradcache.step(model, batches, loss, offload=directory, check=False)

    def measure(name, rows, run):
        model.zero_grad()
        peak = peak_bytes(run, DEVICE)
        time = statistics.median(
            seconds(from_no_gradient(model, run), DEVICE) for _ in range(rounds)
        )
        store = f"{stored[-1] / rows / MIB:.0f}" if stored else ""
        return [name, f"{time / rows:.2f}", f"{peak / MIB:.0f}", store]

    two = lambda: loss_fn(model(volumes[:2].to(DEVICE)), targets[:2]).backward()  # noqa: E731
    with tempfile.TemporaryDirectory() as directory:
        found = [
            measure("Two samples in plain PyTorch", 2, two),
            measure(f"gradcache on {count}, with files", count, partial(step, directory)),
        ]
    return markdown(["Method", "Seconds a sample", "Peak (MiB)", "Stored (MiB a sample)"], found)
