"""The code of docs/recipes.md against plain autograd, and each trap that the page describes."""

import copy
import random
from types import ModuleType

import pytest
import torch
import torch_geometric as pyg
from lightly.loss.swav_loss import sinkhorn
from lightly.models.utils import update_momentum
from monai.data import list_data_collate
from monai.networks.nets import DenseNet
from torch import nn
from torch.nn import functional as F
from transformers import Wav2Vec2Model

import gradcache
from gradcache import GradCacheError, GradCacheWarning, split
from tests.project.manual import blocks, blocks_by_heading
from tests.support.measure import peak_bytes
from tests.support.paths import ROOT
from tests.support.reference import assert_same, seed

pytestmark = pytest.mark.filterwarnings("error::gradcache.GradCacheWarning")

SECTIONS = blocks_by_heading(ROOT / "docs/recipes.md")
VISION, VOLUMES = "Self-supervised vision", "3-D volumes with MONAI"
GRAPHS, AUDIO = "Graphs with PyTorch Geometric", "Audio with wav2vec 2.0"
CLASSIFIER = "A plain classifier"
SLIMMABLE = "A network that changes as it runs"


@pytest.fixture(autouse=True)
def in_float64():
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(before)


def run(code, page):
    seed()
    exec(compile(code, "recipes.md", "exec"), vars(page))


def set_up(heading):
    """The names that a recipe's first block defines. Every call gives equal models and data."""
    page = ModuleType("page")
    run(SECTIONS["Recipes"][0] + SECTIONS[VISION][0], page)
    if heading == SLIMMABLE:
        for block in SECTIONS[CLASSIFIER]:
            run(block, page)
    run(SECTIONS[heading][0], page)
    if hasattr(page, "criterion"):
        page.criterion.double()  # lightly's queue ignores the default dtype.
    return page


def trained(heading):
    """The page's names after a recipe's training loop."""
    page = set_up(heading)
    run(SECTIONS[heading][1], page)
    return page


def assert_trains_like(page, twin, batches, loss_of):
    """The page's loop has left what plain updates leave, with `loss_of(batch)` on the twin."""
    seed()
    for batch in batches():
        twin.optimizer.zero_grad()
        loss_of(batch).backward()
        twin.optimizer.step()
    assert gradient(twin.model).norm() > 1e-3
    assert_same(page.model, twin.model)
    if hasattr(twin, "criterion"):
        assert_same(page.criterion, twin.criterion)


def gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def without_batch_norm(page):
    for layer in page.model.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.eval()
    return page


def assert_is_exact(pages, batch, forward, loss_fn):
    page, twin = pages
    gradcache.step(page.model, split(batch, 2), loss_fn, forward=forward)
    loss_fn(*forward(twin.model, batch)).backward()
    assert_same(page.model, twin.model)


def test_moco():
    twin = set_up("MoCo")
    query, key = twin.model.query, twin.model.key

    def loss_of(views):
        update_momentum(query, key, 0.99)
        return twin.criterion(query(views[0]), key(views[1]))

    assert_trains_like(trained("MoCo"), twin, lambda: twin.loader(8, 8), loss_of)
    assert twin.criterion.memory_bank.bank_ptr == 18


@pytest.mark.parametrize("has_batch_norm", [True, False])
def test_a_queue_in_the_forward_needs_micro_state(has_batch_norm):
    def forward(model, views):
        queries, keys = F.normalize(model.query(views[0])), F.normalize(model.key(views[1]))
        _, negatives = model.queue(keys, update=True)
        logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ negatives], 1)
        return logits, torch.zeros(len(logits), dtype=torch.long)

    page, twin = set_up("MoCo"), set_up("MoCo")
    for each in page, twin:
        each.model.queue = each.criterion.memory_bank
        if not has_batch_norm:
            without_batch_norm(each)
    pieces = split(page.loader(8, 8)[0], 2)
    with pytest.raises(GradCacheError, match=r'bank.*state="micro"'):
        gradcache.step(page.model, pieces, F.cross_entropy, forward=forward)
    options = {"state": "micro", "batch_norm": "micro"}
    gradcache.step(page.model, pieces, F.cross_entropy, forward=forward, **options)
    outputs = [forward(twin.model, piece) for piece in pieces]
    F.cross_entropy(*map(torch.cat, zip(*outputs, strict=True))).backward()
    assert_same(page.model, twin.model)


def test_byol():
    twin = set_up("BYOL")
    online, target, predictor = twin.model.values()

    def loss_of(views):
        update_momentum(online, target, 0.99)
        p0, p1 = (predictor(online(x)) for x in views)
        z0, z1 = (target(x) for x in views)
        return -(F.cosine_similarity(p0, z1) + F.cosine_similarity(p1, z0)).mean() / 2

    assert_trains_like(trained("BYOL"), twin, lambda: twin.loader(8, 8), loss_of)


def moves_the_target(model, views):
    update_momentum(model.online, model.target, 0.5)
    return model.predictor(model.online(views[0])), model.target(views[1])


@pytest.mark.parametrize("has_batch_norm", [True, False])
def test_a_momentum_update_in_the_forward_is_exact(has_batch_norm):
    page, _ = pages = trained("BYOL"), trained("BYOL")
    for each in () if has_batch_norm else pages:
        without_batch_norm(each)
    assert_is_exact(pages, page.views, moves_the_target, page.criterion)


def test_dino():
    twin = set_up("DINO")
    student, teacher = twin.model.values()

    def loss_of(crops):
        update_momentum(student, teacher, 0.996)
        return twin.criterion([teacher(x) for x in crops[:2]], [student(x) for x in crops])

    assert_trains_like(trained("DINO"), twin, lambda: twin.loader(8, 8, 4, 4), loss_of)
    assert twin.criterion.center.any()


@pytest.mark.parametrize("rows", [3, 8, 16])
def test_many_crops_are_not_taken_for_samples(rows):
    crops = [torch.randn(rows, 3, side, side) for side in [8] * 2 + [4] * 6]
    pieces = split(crops, 2)
    for index, crop in enumerate(crops):
        assert torch.equal(torch.cat([piece[index] for piece in pieces]), crop)


def test_crops_of_one_size_need_a_tuple():
    crops = list(torch.randn(4, 6, 3, 8, 8))
    with pytest.raises(GradCacheError, match="tuple"):
        split(crops, 2)
    assert torch.equal(split(tuple(crops), 2)[1][3], crops[3][2:4])


def test_concatenated_crops_reach_the_loss_in_the_full_batchs_order():
    def forward(model, crops):
        large, small = torch.cat(crops[:2]), torch.cat(crops[2:])
        return model.teacher(large), torch.cat([model.student(large), model.student(small)])

    def loss_for(page):
        return lambda teacher, student: page.criterion(teacher.chunk(2), student.chunk(4))

    page, twin = set_up("DINO"), set_up("DINO")
    crops = page.loader(8, 8, 4, 4)[0]
    gradcache.step(page.model, split(crops, 2), loss_for(page), forward=forward)
    loss_for(twin)(*forward(twin.model, crops)).backward()
    assert_same(page.model, twin.model)
    assert_same(page.criterion, twin.criterion)


@pytest.mark.parametrize("has_batch_norm", [True, False])
def test_a_centre_in_the_forward_is_exact(has_batch_norm):
    def forward(model, crops):
        outputs = model.teacher(crops[0])
        targets = ((outputs - model.dino.center[0]) / 0.04).softmax(1)
        model.dino.update_center(outputs[None])
        return model.student(crops[1]), targets

    pages = set_up("DINO"), set_up("DINO")
    for page in pages:
        page.model.dino = page.criterion
        if not has_batch_norm:
            without_batch_norm(page)
    assert_is_exact(pages, page.loader(8, 4)[0], forward, F.cross_entropy)


def test_swav():
    twin = set_up("SwaV")
    encoder, prototypes = twin.model.values()

    def loss_of(crops):
        prototypes.normalize()
        scores = [prototypes(F.normalize(encoder(x))) for x in crops]
        return twin.criterion(scores[:2], scores[2:])

    assert_trains_like(trained("SwaV"), twin, lambda: twin.loader(8, 8, 4, 4), loss_of)


def test_sinkhorn_in_the_forward_is_refused():
    def forward(model, crops):
        large, small = (model.prototypes(F.normalize(model.encoder(x))) for x in crops)
        return small, sinkhorn(large.detach())

    page = set_up("SwaV")
    with pytest.raises(GradCacheError, match="mixes"):
        gradcache.step(page.model, split(page.loader(8, 4)[0], 2), F.cross_entropy, forward=forward)


def test_volumes():
    twin = set_up(VOLUMES)

    def loss_of(batch):
        return twin.criterion(twin.model(batch["image"].as_tensor()), batch["target"])

    batches = twin.DataLoader(twin.scans, batch_size=4)
    assert_trains_like(trained(VOLUMES), twin, lambda: batches, loss_of)


def test_the_forward_gets_each_volumes_metadata_and_the_loss_gets_plain_tensors():
    def forward(model, batch):
        return model(batch["image"]), batch["image"].affine[:, 0, 0]

    def loss_fn(features, spacings):
        assert type(features) is torch.Tensor
        assert spacings.tolist() == [1, 2, 3, 4]
        return features.square().mean()

    page = set_up(VOLUMES)
    for spacing, scan in enumerate(page.scans, 1):
        scan["image"].affine[0, 0] = spacing
    batch = list_data_collate(page.scans[:4])
    assert gradcache.step(page.model, split(batch, 2), loss_fn, forward=forward) > 0


def test_batch_norms_inputs_fill_the_memory_unless_they_are_offloaded(tmp_path):
    def growth(norm, **options):
        """The bytes that each further volume adds to the peak."""
        model = DenseNet(3, 1, 2, init_features=4, growth_rate=2, block_config=(1,), norm=norm)

        def peak(count):
            pieces = split(volumes[:count], 1)
            return peak_bytes(lambda: gradcache.step(model, pieces, torch.var, **options))

        peak(2)  # The first step also audits the model.
        return (peak(10) - peak(4)) / 6

    volumes = torch.randn(10, 1, 16, 16, 16)
    first_input = 4 * 8**3 * volumes.element_size()
    assert growth("batch") > first_input
    assert growth("batch", offload=tmp_path) < first_input / 10
    assert growth("instance") < first_input / 10


def test_graphs():
    twin = set_up(GRAPHS)

    def loss_of(batch):
        nodes = twin.model(batch.x, batch.edge_index)
        return F.cross_entropy(nodes @ pyg.nn.global_mean_pool(nodes, batch.batch).T, batch.batch)

    assert_trains_like(
        trained(GRAPHS), twin, lambda: pyg.loader.DataLoader(twin.graphs, 6), loss_of
    )


def test_indices_into_the_batch_are_refused():
    def forward(model, batch):
        nodes = model(batch.x, batch.edge_index)
        return nodes, pyg.nn.global_mean_pool(nodes, batch.batch), batch.batch

    def loss_fn(nodes, summaries, owners):
        return F.cross_entropy(nodes @ summaries.T, owners)

    page = set_up(GRAPHS)
    batch = pyg.data.Batch.from_data_list(page.graphs[:6])
    with pytest.raises(GradCacheError, match="place"):
        gradcache.step(page.model, split(batch, 2), loss_fn, forward=forward)


def recordings_of(page):
    return lambda: torch.utils.data.DataLoader(page.recordings, 6, collate_fn=page.pad)


def test_audio_without_random_layers():
    def loss_of(batch):
        return twin.criterion(*page.embed_audio(twin.model, batch))

    page, twin = set_up(AUDIO), set_up(AUDIO)
    page.model.eval()
    twin.model.eval()
    run(SECTIONS[AUDIO][1], page)
    assert_trains_like(page, twin, recordings_of(twin), loss_of)


def test_audio_with_random_layers_is_exact_for_the_draws_of_each_micro_batch():
    def loss_of(batch):
        pieces = zip(*(tensor.split(2) for tensor in batch), strict=True)
        outputs = [page.embed_audio(twin.model, piece) for piece in pieces]
        return twin.criterion(*map(torch.cat, zip(*outputs, strict=True)))

    page, twin = trained(AUDIO), set_up(AUDIO)
    assert_trains_like(page, twin, recordings_of(twin), loss_of)


@pytest.mark.parametrize(("norm", "is_exact"), [("group", False), ("layer", True)])
def test_padding_each_micro_batch_on_its_own(norm, is_exact):
    page = trained(AUDIO)
    page.config.feat_extract_norm = norm
    model, samples = Wav2Vec2Model(page.config).eval(), page.recordings[:4]
    twin, whole = copy.deepcopy(model), page.pad(samples)
    arguments = model, split(samples, 2, collate=page.pad), page.criterion
    assert gradcache.verify(*arguments, forward=page.embed_audio, whole=whole).ok == is_exact
    if not is_exact:
        with pytest.raises(GradCacheError, match="padding"):
            gradcache.step(*arguments, forward=page.embed_audio)
        arguments = model, split(whole, 2), page.criterion
    gradcache.step(*arguments, forward=page.embed_audio)
    page.criterion(*page.embed_audio(twin, whole)).backward()
    assert_same(model, twin)


def test_a_classifier():
    page, twin = trained(CLASSIFIER), set_up(CLASSIFIER)
    F.cross_entropy(twin.model(twin.images), twin.labels).backward()
    assert_same(page.model, twin.model)


def info_nce(queries, candidates, answers):
    return F.cross_entropy(F.normalize(queries) @ F.normalize(candidates).T / 0.05, answers)


def test_several_passages_for_each_query():
    page, twin = (make("Several passages for each query") for make in (trained, set_up))
    info_nce(twin.model(twin.queries), twin.model(twin.passages), 3 * torch.arange(6)).backward()
    assert_same(page.model, twin.model)


def test_a_bank_of_negatives():
    page, twin = (make("A bank of negatives") for make in (trained, set_up))

    def loss_of(batch):
        queries, passages = twin.model(batch)
        candidates = torch.cat([passages, twin.bank])
        twin.bank = candidates.detach()[:10]
        return info_nce(queries, candidates, torch.arange(6))

    assert_trains_like(page, twin, lambda: twin.pairs, loss_of)


def test_the_loop_that_was_changed_from_accumulation():
    (diff,) = blocks(ROOT / "docs/recipes.md", "diff")
    views, weights = torch.randn(2, 16, 8), {}
    for sign, size in (("+", 2), ("-", 2), ("whole", 8)):
        page = set_up("A bank of negatives")
        page.device, page.loader = "cpu", list(zip(*(x.split(size) for x in views), strict=True))
        run("\n".join(line[1:] for line in diff.splitlines() if line[0] == sign), page)
        for left, right in page.loader if sign == "whole" else ():
            info_nce(page.model(left), page.model(right), torch.arange(8)).backward()
            page.optimizer.step()
            page.optimizer.zero_grad()
        weights[sign] = page.model.weight
    torch.testing.assert_close(weights["+"], weights["whole"], rtol=0, atol=1e-10)
    assert not torch.allclose(weights["-"], weights["whole"])


def test_a_slimmable_network():
    page, twin = trained(SLIMMABLE), set_up(SLIMMABLE)
    model, widest = twin.model, twin.model(twin.images)
    F.cross_entropy(widest, twin.labels).backward()
    seed()
    for _ in range(2):
        model.width, model.side = random.choice([4, 8, 12]), random.choice([4, 6, 8])
        F.cross_entropy(model(twin.images), widest.detach().softmax(1)).backward()
    assert_same(page.model, model)


def test_a_width_drawn_in_the_forward_pools_the_micro_batches_that_drew_it():
    def forward(model, batch):
        model.width = random.choice([4, 8])
        return model(batch[0]), batch[1]

    page, twin = set_up(SLIMMABLE), set_up(SLIMMABLE)
    seed()
    pieces = split((page.images, page.labels), 2)
    with pytest.warns(GradCacheWarning, match="slowest route"):
        gradcache.step(page.model, pieces, F.cross_entropy, forward=forward)
    seed()
    widths = torch.tensor([random.choice([4, 8]) for _ in range(4)]).repeat_interleave(2)[:7]
    for twin.model.width in 4, 8:
        rows = widths == twin.model.width
        logits = twin.model(twin.images[rows])
        (F.cross_entropy(logits, twin.labels[rows], reduction="sum") / 7).backward()
    torch.testing.assert_close(gradient(page.model), gradient(twin.model), rtol=0, atol=1e-10)
