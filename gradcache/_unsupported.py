"""Models whose gradient would be wrong, and that are refused."""

from torch.nn.parallel import DistributedDataParallel

from gradcache._errors import InexactError
from gradcache._graph import Graph
from gradcache._tower import Tower


def refuse_unsupported(tower: Tower) -> None:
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


def refuse_unseen_batch_norm(graph: Graph, since: int) -> None:
    """The graph's last word on BatchNorm, for a call that the search of the model's code missed."""
    for node in graph.nodes:
        is_batch_norm = "BatchNorm" in node.name() and getattr(node, "_saved_training", False)
        # Instance norm is BatchNorm of one row.
        if is_batch_norm and node._sequence_nr() >= since and node._input_metadata[0].shape[0] > 1:
            raise InexactError(
                "The model takes batch statistics in a place where gradcache cannot pool them. "
                "Call `F.batch_norm` from a module's `forward`, or accept the statistics of each "
                'micro-batch with batch_norm="micro".'
            )
