"""Models whose gradient would be wrong, refused before anything runs."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradcache._errors import InexactError
from gradcache._tower import Tower


def refuse_unsupported(tower: Tower, batch_norm: str) -> None:
    for module in tower.reach.modules:
        if isinstance(module, DistributedDataParallel) or "FSDP" in type(module).__name__:
            raise InexactError("Distributed wrappers are not supported. Pass the inner module.")
        if (
            getattr(module, "scale_grad_by_freq", False)
            and module.get_parameter("weight").requires_grad
        ):
            raise InexactError(
                "An embedding with scale_grad_by_freq=True would count words in each micro-batch, "
                "not in the batch. Switch that option off."
            )
    for name, module in tower.model.named_modules() if batch_norm == "exact" else ():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and (
            module.training or module.running_mean is None
        ):
            raise InexactError(
                f"BatchNorm layer {name!r} would use the statistics of each micro-batch, not the "
                'batch\'s. Accept that with batch_norm="micro", or put the layer in eval mode.'
            )
