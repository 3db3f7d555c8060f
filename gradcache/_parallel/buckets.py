"""Which parameters DDP reduces, and which of them travel together."""

import sys
from typing import Any

from torch import Tensor, nn
from torch import distributed as dist

from gradcache._errors import InexactError


def bucketed_parameters(module: Any) -> list[list[Tensor]]:
    """Those that were trainable when the module was wrapped, bucket by bucket."""
    try:
        return [bucket.parameters() for bucket in module.reducer._get_zeros_like_grad_buckets()]
    except RuntimeError:  # The bucket of a sparse gradient cannot be read before its first use.
        if not sparse_parameters(module):
            raise
    parameters, are_sparse = module._build_params_for_reducer()
    logged = module._get_ddp_logging_data()
    expected = logged["num_parameter_tensors"], logged["total_parameter_size_bytes"]
    if (len(parameters), sum(parameter.nbytes for parameter in parameters)) != expected:
        raise InexactError(
            "This model has sparse gradients, and parameters were frozen or unfrozen after DDP "
            "was made, so it is not known which ones DDP reduces. Wrap the model again."
        )
    indices, _ = dist._compute_bucket_assignment_by_size(parameters, [sys.maxsize], are_sparse)
    return [[parameters[index] for index in bucket] for bucket in reversed(indices)]


def sparse_parameters(module: nn.Module) -> set[Tensor]:
    """Those of which DDP expects a sparse gradient."""
    kinds = nn.Embedding, nn.EmbeddingBag
    return {layer.weight for layer in module.modules() if isinstance(layer, kinds) and layer.sparse}
