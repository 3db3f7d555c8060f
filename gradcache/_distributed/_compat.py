"""The private names of torch's DDP, FSDP and c10d, each behind a function that gives its reason."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor, nn
from torch import distributed as dist

from gradcache._process import shadowed

FSDP1_MARKS = "_fsdp_flattened", "_is_flat_param"  # Nothing else on a parameter shows its wrapper.
_SILENCED = "by gradcache"  # It counts as true, and can be told from the user's own True.


def is_replicated(kind: type) -> bool:
    """`replicate()` only adds a base class, which is known by name so that nothing is imported."""
    package = "torch.distributed._composable"
    return any(x.__name__ == "DDP" and x.__module__.startswith(package) for x in kind.__mro__)


def steps_in_backward(parameter: Tensor) -> bool:
    """The only sign on a parameter of an optimizer that runs inside autograd."""
    return hasattr(parameter, "_in_backward_optimizers")


# DDP has no public way to split an iteration into its parts.


def enclosing_ddp() -> Any:
    """The DDP whose forward is running. The step's arguments need not lead to it."""
    return nn.parallel.DistributedDataParallel._get_active_ddp_module()


def inside_forward(ddp: Any) -> AbstractContextManager[None]:
    """In here, it is the `enclosing_ddp`."""
    return ddp._inside_ddp_forward()


def hidden_options(ddp: Any) -> dict[str, bool]:
    """Those that DDP keeps under no public name. Its flag stays set after a `join()` block."""
    return {
        "delay_all_reduce_named_params": bool(ddp._delay_all_reduce_params),
        'optimize_ddp="python_reducer"': ddp._use_python_reducer is True,
        "join()": ddp._join_config.enable,
    }


def initialize_ddp(ddp: Any) -> None:
    """Let DDP take over the optimizers that step in the backward pass, as a forward does."""
    if not ddp._lazy_init_ran:
        ddp._lazy_init()


def silenced(ddp: Any) -> AbstractContextManager[None]:
    """With this flag, DDP does nothing before or after its module's forward."""
    return shadowed(ddp, _use_python_reducer=_SILENCED)


def buffer_broadcast(ddp: Any, after_forward: bool = False) -> Callable[[], None] | None:
    """What DDP would do for its buffers now, before a forward or after one."""
    is_due = ddp._check_sync_bufs_post_fwd() if after_forward else ddp._check_sync_bufs_pre_fwd()
    return ddp._sync_buffers if is_due else None


def as_output(ddp: Any, output: Tensor) -> Tensor:
    """Treat `output` as the result of a forward: DDP reduces when it is backpropagated."""
    with shadowed(ddp, _use_python_reducer=False):
        with shadowed(ddp, require_forward_param_sync=False):  # The buffers were broadcast before.
            ddp._pre_forward(None)
        return ddp._post_forward(output)


def buckets(ddp: Any) -> list[list[Tensor]] | None:
    """The parameters that were trainable when it was made, bucket by bucket. None if unknown."""
    try:
        return [bucket.parameters() for bucket in ddp.reducer._get_zeros_like_grad_buckets()]
    except RuntimeError:  # The bucket of a sparse gradient cannot be read before its first use.
        parameters, are_sparse = ddp._build_params_for_reducer()
        if not any(are_sparse):
            raise
    logged = ddp._get_ddp_logging_data()
    expected = logged["num_parameter_tensors"], logged["total_parameter_size_bytes"]
    if (len(parameters), sum(parameter.nbytes for parameter in parameters)) != expected:
        return None
    indices, _ = dist._compute_bucket_assignment_by_size(parameters, [sys.maxsize], are_sparse)
    return [[parameters[index] for index in bucket] for bucket in reversed(indices)]


def has_own_parameters(ddp: Any) -> bool:
    """False while `verify` works on copies in float64, which the reducer does not see."""
    return not set(ddp.parameters()).isdisjoint(ddp._module_parameters)


def make_graph_dynamic(
    ddp: Any, buckets: list[list[Tensor]], sparse: set[Tensor], finds_unused: bool
) -> Callable[[Any], None]:
    """Give DDP a dynamic reducer with the same buckets and hook, since it has no switch for that.

    Returns the function of the DDP that undoes this. Neither communicates.
    """
    parameters = [parameter for bucket in reversed(buckets) for parameter in bucket]
    places = {parameter: index for index, parameter in enumerate(parameters)}
    are_sparse = [parameter in sparse for parameter in parameters]
    names = {places[x]: name for name, x in ddp.module.named_parameters() if x in places}
    hook, found_unused = _hook_name(ddp), ddp.find_unused_parameters
    with _trainable(parameters):
        reducer = dist.Reducer(
            parameters,
            [[places[parameter] for parameter in bucket] for bucket in buckets],
            [ddp.bucket_bytes_cap] * len(buckets),
            ddp.process_group,
            are_sparse,
            ddp.bucket_bytes_cap,
            finds_unused,
            ddp.gradient_as_bucket_view,
            names,
        )
    # Until a static reducer has counted, replays would spoil its count. So it is made anew later.
    counted = (ddp.reducer, ddp.logger) if ddp._static_graph_delay_allreduce_enqueued else None
    if not counted:
        ddp.reducer._remove_autograd_hooks()
    reducer.set_logger(logger := dist.Logger(reducer))
    ddp.reducer, ddp.logger = reducer, logger
    ddp.static_graph, ddp.find_unused_parameters = False, finds_unused
    _register_hook(ddp, hook)

    def undo(ddp: Any) -> None:
        latest_hook, ddp.find_unused_parameters = _hook_name(ddp), found_unused
        if counted:
            ddp.reducer, ddp.logger = counted
        else:
            with _trainable(parameters):
                ddp._ddp_init_helper(parameters, are_sparse, names, True)
            ddp.reducer._set_static_graph()
            ddp.logger._set_static_graph()
        if not (counted and hook):
            _register_hook(ddp, latest_hook)
        ddp.static_graph = True
        reducer._remove_autograd_hooks()

    return undo


def _hook_name(ddp: Any) -> str:
    """The logger has the only record of a built-in communication hook."""
    return ddp._get_ddp_logging_data().get("comm_hook", "")


def _register_hook(ddp: Any, name: str) -> None:
    if not name:
        return
    ddp.logger._set_comm_hook_name(name)
    for hook, state in ddp._comm_hooks:
        dist._register_comm_hook(ddp.reducer, state, hook)
    for kind in dist.BuiltinCommHookType.__members__.values():
        if name == str(kind):
            dist._register_builtin_comm_hook(ddp.reducer, kind)
    if ddp._lazy_init_ran and any(map(steps_in_backward, ddp._module_parameters)):
        ddp.reducer._set_optimizer_in_backward()


@contextmanager
def _trainable(parameters: list[Tensor]) -> Iterator[None]:
    """A reducer cannot be made for a parameter that has been frozen since the wrapping."""
    frozen = [parameter.requires_grad_() for parameter in parameters if not parameter.requires_grad]
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


# FSDP1 shows neither its shards nor its place in an iteration.


def flat_parameters(units: list[Any]) -> list[Any]:
    return [unit._handle.flat_param for unit in units if unit._handle]


def original_shapes(flat: Any) -> dict[Tensor, Any]:
    """With `use_orig_params`, the parameters that hold parts of this one, and their own shapes."""
    return dict(zip(flat._params or (), flat._shapes, strict=False))


def has_unreduced_gradient(flat: Any) -> bool:
    return flat.grad is not None and flat.grad.shape != flat._sharded_size


def is_idle_root(unit: Any) -> bool:
    return unit._is_root is not False and unit.training_state.name == "IDLE"


def ignored_parameters(unit: Any) -> set[Tensor]:
    return unit._ignored_params


def replica_group(unit: Any) -> Any:
    """Under hybrid sharding, the ranks that hold the same shards as this one. Else None."""
    return getattr(unit, "_inter_node_pg", None)


def always_reducing(unit: Any) -> AbstractContextManager[None]:
    """The opposite of `no_sync`."""
    return shadowed(unit, _sync_gradients=True)


def end_fsdp1_iteration(roots: list[Any], units: list[Any]) -> None:
    """FSDP1 hooks the first forward of an iteration. Under mixed precision it misses later ones."""
    from torch.distributed.fsdp._runtime_utils import _post_backward_final_callback

    for root in (root for root in roots if root._is_root):
        for handle in root._all_handles:
            handle.flat_param._post_backward_called = False
            handle._training_state = type(handle._training_state).IDLE
        _post_backward_final_callback(root, root)
    for unit in (unit for unit in units if unit._handle and unit._use_orig_params):
        if not unit._handle.uses_sharded_strategy:  # It overlooks one that was only prefetched.
            unit._handle._use_sharded_views()
        elif unit.sharding_strategy.name in ("SHARD_GRAD_OP", "_HYBRID_SHARD_ZERO2"):
            reshard(unit)  # It has just done so if the forward had a graph. Ranks differ in that.


def reshard(unit: Any) -> None:
    """FSDP1 frees some gathered parameters only in a backward pass."""
    from torch.distributed.fsdp._runtime_utils import _reshard

    handle = unit._handle if unit._is_root is not None else None
    if handle and handle.uses_sharded_strategy and not handle.needs_unshard():
        _reshard(unit, handle, True)


# FSDP2 has setters for its options, but no getters, and begins and ends an iteration only in hooks.


def parameter_groups(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def whole_parameters(group: Any) -> Iterator[Tensor | None]:
    """Those that stand in for the shards in a forward. Each is made when it is first gathered."""
    return (getattr(parameter, "_unsharded_param", None) for parameter in group.fsdp_params)


def initialize_fsdp2(root: Any) -> None:
    root._get_fsdp_state()._lazy_init()


def end_fsdp2_backward(root: Any) -> None:
    """What FSDP2 does after a backward pass: scatter the gradients that are left."""
    root._get_fsdp_state()._root_post_backward_final_callback()


def run_pre_hooks(root: nn.Module, package: str, inputs: Any) -> Any:
    """A module has no public way to run one package's hooks without its forward."""
    for key, hook in list(root._forward_pre_hooks.items()):
        if not getattr(hook, "__module__", "").startswith(package):
            continue
        if key in root._forward_pre_hooks_with_kwargs:
            inputs, _ = hook(root, inputs, {}) or (inputs, {})
        else:
            inputs = hook(root, inputs) or inputs
    return inputs


def run_post_hooks(root: nn.Module, package: str, outputs: Any) -> Any:
    for hook in list(root._forward_hooks.values()):
        if getattr(hook, "__module__", "").startswith(package):
            outputs = hook(root, (), outputs) or outputs
    return outputs
