"""What takes four ranks to see: replies that are passed on, and memory that stays flat."""

from unittest import mock

from torch import distributed as dist

from gradcache import losses
from tests.support.dense_losses import leaves
from tests.support.measure import peak_bytes
from tests.support.rank_losses import ROWS, calls, compare, owns


def check_half_a_ring(rank, world):
    for own in owns(rank, world):
        inputs = leaves((ROWS, 5), (ROWS, 5))
        compare(losses.NTXentLoss(), losses.NTXentLoss(distributed=False), inputs, own)


def check_memory_is_flat(rank, world):
    pair, _ = dist.new_subgroups(2)
    on_two = calls(1024, tile_size=256, distributed=pair)
    for name, call in calls(1024, tile_size=256).items():
        two, four = peak_bytes(on_two[name]), peak_bytes(call)
        assert four <= 1.02 * two, (name, two, four)


def check_traffic(rank, world):
    rows, width = 8, 16
    block, column = rows * width * 4, rows * 4
    expected = {
        "CLIPLoss": (world - 1) * (3 * block + 3 * column),
        "InfoNCELoss": (world - 1) * 3 * 2 * block,
        "NTXentLoss": world // 2 * 2 * (3 * block + 3 * column),
        "DCLLoss": world // 2 * 2 * (3 * block + 3 * column),
        "SigLIPLoss": (world - 1) * 2 * block,
        "SupConLoss": world // 2 * (3 * block + 3 * column) + (world - 1) * (block + rows * 8),
    }
    for name, call in calls(rows).items():
        with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as spy:
            call()
        operations = [operation for (batch,), _ in spy.call_args_list for operation in batch]
        assert sum(x.tensor.nbytes for x in operations if x.op is dist.isend) == expected[name]
