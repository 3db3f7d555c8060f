"""BatchNorm that cannot be made exact."""

from torch import nn
from torch.jit import ScriptModule

from gradcache._errors import InexactError
from gradcache._model.batch_statistics import may_use_batch_statistics, uses_batch_statistics
from gradcache._model.reach import Reach
from gradcache._tower import Tower

MICRO = 'Or accept the statistics of each micro-batch with batch_norm="micro".'


def refuse_out_of_reach(tower: Tower) -> None:
    """Calls that do not pass through Python on this thread cannot be intercepted."""
    for module in tower.reach.modules:
        if isinstance(module, ScriptModule) and uses_batch_statistics(module):
            raise InexactError(
                f"BatchNorm inside TorchScript cannot be made exact. Pass the eager model. {MICRO}"
            )
        is_spread = isinstance(module, nn.DataParallel) and len(module.device_ids) > 1
        if is_spread and may_use_batch_statistics(Reach(module)):
            raise InexactError(
                "BatchNorm inside nn.DataParallel on several GPUs cannot be made exact. Pass "
                f"`model.module`, or use DistributedDataParallel. {MICRO}"
            )
