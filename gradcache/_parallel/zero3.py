"""DeepSpeed ZeRO-3, which gathers each layer's parameters for every call, with ranks in lockstep.

DeepSpeed reduces each micro-batch's gradient as it always does, so no rank holds a whole one. The
resulting shards are taken before they reach its optimizer, and are added up here in float32. The
optimizer gets their sum once all ranks have succeeded, so an error leaves it nothing to undo.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from gradcache._compat import leaf_hook_tables
from gradcache._errors import InexactError
from gradcache._parallel.deepspeed import DeepSpeed, refuse_step_under_accelerate
from gradcache._parallel.shard_reads import RefusingShards
from gradcache._process import shadowed
from gradcache._state.gradients import Gradients


class Zero3(DeepSpeed):
    """One engine at ZeRO stage 3. Without an optimizer, it can only be evaluated."""

    is_sharded = in_lockstep = takes_each_gradient = True

    def __init__(self, engine: Any, pools_statistics: bool) -> None:
        super().__init__(engine)
        self.hooked = self._parameters
        self._optimizer: Any = engine.optimizer
        self._gatherer = getattr(self._optimizer, "parameter_offload", self._optimizer)
        self._is_trained = self._gatherer is not self._optimizer
        # DeepSpeed's list of the modules whose forward is running.
        self._running = sys.modules["deepspeed.runtime.zero.parameter_offload"].FWD_MODULE_STACK
        self._depth = len(self._running)
        self._totals: dict[Any, Tensor] = {}
        self._own_parts: dict[str, Any] = {}  # Those of the optimizer that a step replaces.
        self._refuse_unsupported(pools_statistics)

    def _refuse_unsupported(self, pools_statistics: bool) -> None:
        config, optimizer = self._engine._config.zero_config, self._optimizer
        is_training = self._is_trained and torch.is_grad_enabled()
        if not hasattr(self._gatherer, "release_backward_leftovers"):
            raise InexactError(
                "ZeRO-3 has not been shown exact with this version of DeepSpeed. Install DeepSpeed "
                "0.20 or later, or use ZeRO stage 2."
            )
        tables = (table for x in self._parameters for table in leaf_hook_tables(x))
        packages = {getattr(hook, "__module__", "") for each in tables for hook in each.values()}
        offloads = filter(None, (config.offload_param, config.offload_optimizer))
        for case, applies in {
            'exact BatchNorm, which runs the model in pieces (batch_norm="micro" works)': (
                pools_statistics
            ),
            "a hook on a parameter, which would see each micro-batch's gradient": (
                is_training and any(not name.startswith("deepspeed") for name in packages)
            ),
            "ZeRO++, whose quantised sums and second partition have not been shown exact": (
                config.zero_quantized_gradients
                or config.zero_quantized_weights
                or config.zero_hpz_partition_size > 1
            ),
            "NVMe offload, ZenFlow or another variant of its optimizer, which are untested": (
                any(offload.device == "nvme" for offload in offloads)
                or getattr(optimizer, "zenflow", False)
                or (is_training and type(optimizer).__name__ != "DeepSpeedZeroOptimizer_Stage3")
            ),
            "`coalesce_grad_reduction`, which leaves whole gradients on the parameters": (
                is_training and getattr(optimizer, "_coalesce_grad_reduction", False)
            ),
        }.items():
            if applies:
                raise InexactError(
                    f"Under ZeRO-3, replays cannot be combined with {case}. Leave that out, or use "
                    "ZeRO stage 2."
                )

    def stored(self, leaf: Any) -> Tensor:
        return leaf.ds_tensor

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """In here, calling the engine is calling its module, and gradients go to the totals."""
        with (
            ExitStack() as failure,
            shadowed(self._engine, forward=self._engine.module),
            self._diverting_gradients() if self._is_trained else nullcontext(),
        ):
            failure.callback(self._abandon)
            yield
            failure.pop_all()

    @contextmanager
    def _diverting_gradients(self) -> Iterator[None]:
        optimizer = self._optimizer
        self._own_parts = {
            name: getattr(optimizer, name) for name in ("_backward_hook_state", "partition_grads")
        }
        # With a blank record of the backward pass, no replay is taken for the end of one.
        with shadowed(optimizer, _backward_hook_state=type(optimizer._backward_hook_state)()):
            if any(bucket.params for bucket in optimizer.ipg_buckets.values()):
                self._reduce_buckets()  # They hold the gradient of another term of the loss.
            with shadowed(optimizer, partition_grads=self._add):
                yield

    def summed_apart(self) -> list[Tensor]:
        refuse_step_under_accelerate()
        return []

    def before_forward(self) -> None:
        """Forget a forward that was cut short, and free what a backward pass has left gathered."""
        del self._running[self._depth :]
        self._gatherer.release_backward_leftovers()

    def before_loss(self) -> None:
        """Gather the small parameters and the outermost module's, such as a temperature."""
        self._gatherer.get_param_coordinator()._clean_inflight_param_registry()
        own = self._engine.module.parameters(recurse=False)
        gather_parameters([*own, *self._gatherer.persistent_parameters])

    def watching_loss(self) -> RefusingShards:
        return RefusingShards(
            _is_freed,
            "The loss reads a parameter that ZeRO-3 has sharded, so it sees an empty tensor. "
            "Compute that term in the model's forward, or make the parameter an attribute of the "
            "outermost module.",
        )

    def before_backward(self) -> None:
        """DeepSpeed's buckets can hold only one gradient of each parameter."""
        self._reduce_buckets()

    def after_backward(self) -> None:
        self._reduce_buckets()

    def reduce(self, gradients: Gradients) -> None:
        loss = torch.zeros((), device=self._engine.device, requires_grad=True).clone()
        loss.register_hook(lambda _: self.after_replay([]))
        with shadowed(self._optimizer, **self._own_parts):
            self._engine.backward(loss)

    def after_replay(self, unused: list[Tensor]) -> None:
        """Give the optimizer the totals, as if one backward pass had produced them."""
        from deepspeed.accelerator import get_accelerator

        super().after_replay(unused)
        totals, self._totals = self._totals, {}
        with get_accelerator().stream(self._optimizer.reduce_and_partition_stream):
            for parameter in sorted(totals, key=lambda parameter: parameter.ds_id):
                total = totals.pop(parameter).to(self._engine.device)
                self._optimizer.partition_grads([parameter], [total])

    def _reduce_buckets(self) -> None:
        if self._is_trained:
            self._optimizer.overlapping_partition_gradients_reduce_epilogue()

    def _add(self, parameters: list[Any], shards: list[Tensor]) -> None:
        """Stands in for `partition_grads`. The totals lie where the optimizer's own shards do."""
        device = self._optimizer.grad_partitions_flat_buffer.device
        for parameter, shard in zip(parameters, shards, strict=True):
            if parameter not in self._totals:
                size = parameter.partition_numel()
                self._totals[parameter] = torch.zeros(size, dtype=torch.float32, device=device)
            self._totals[parameter][: shard.numel()] += shard.flatten().to(device)
            if parameter.grad is not None and parameter.grad.device.type != "cpu":
                parameter.grad.record_stream(torch.accelerator.current_stream())
            parameter.grad = None

    def _abandon(self) -> None:
        """After an error: drop the gradients that are on their way, and shard all parameters."""
        self._totals = {}
        for bucket in self._optimizer.ipg_buckets.values() if self._is_trained else ():
            bucket.clear_params()
        for parameter in self._parameters:
            parameter.grad = None
        for module in self._engine.module.modules():
            if hasattr(module._parameters, "_in_forward"):
                module._parameters._in_forward = False
        self.before_forward()
        self._gatherer.partition_all_parameters()


def gather_parameters(parameters: Iterable[Any]) -> None:
    """Make those whole that ZeRO-3 has sharded, until it next frees them. All ranks must call."""
    if missing := list(filter(_is_freed, dict.fromkeys(parameters))):
        missing[0].all_gather(param_list=missing)


def _is_freed(tensor: Any) -> bool:
    return hasattr(tensor, "ds_status") and tensor.ds_status.name == "NOT_AVAILABLE"
