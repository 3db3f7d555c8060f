"""DeepSpeed's engines, at every ZeRO stage. It is imported only if the user has made one."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gradcache._compat import hooks_removed, leaf_hook_tables, parameter_table
from gradcache._distributed.wrapper import (
    KnownGradients,
    RefusingShards,
    ShardSums,
    Wrapper,
    refuse_any,
)
from gradcache._errors import InexactError, UsageError
from gradcache._process import shadowed
from gradcache._state.gradients import Gradients

PACKAGE = "deepspeed"
MARKS = "ds_id", "_hp_mapping"  # The attributes that it leaves on parameters.


class DeepSpeed(Wrapper):
    """One engine up to ZeRO-2, where every rank has whole parameters.

    Its hooks reduce and free a gradient as soon as it arrives. So the engine is set aside while the
    micro-batches run, and gets their sum in one `engine.backward`.
    """

    def __init__(self, engine: Any) -> None:
        cases = {
            "pipeline, tensor, sequence or expert parallelism": (
                engine.pipeline_parallelism or engine.mpu is not None or engine.has_moe_layers
            ),
            "`torch_autocast` or `fp16.auto_cast`": (
                engine.torch_autocast_enabled() or engine.fp16_auto_cast()
            ),
            "DeepCompile": engine.is_deepcompile_enabled(),
        }
        refuse_any(cases, "DeepSpeed", ", or use FSDP2 (torch.distributed.fsdp.fully_shard)")
        self._engine, self.roots, self._owned = engine, [engine], set(engine.module.parameters())
        self.summed_apart = self._trained = [
            x for x in engine.module.parameters() if x.requires_grad
        ]
        self.process_group, self.scales_loss = engine.data_parallel_group, engine.fp16_enabled()

    def owns(self, leaf: Tensor) -> bool:
        return leaf in self._owned

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """In here, calling the engine is calling the module inside it."""
        module = self._engine.module
        with shadowed(self._engine, forward=module), hooks_removed([module], PACKAGE):
            yield

    def scale(self, loss: Tensor) -> Tensor:
        """What `engine.backward` would differentiate."""
        state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
        if state is not None and state._shared_state.get("distributed_type") == "DEEPSPEED":
            raise UsageError(
                "Accelerate updates a DeepSpeed model inside `accelerator.backward`, so after "
                "`step` nothing would. Use `accelerator.backward(cached_loss(...))`."
            )
        loss = loss / self._engine.gradient_accumulation_steps()
        return self._engine.scale(loss) if self.scales_loss else loss

    def after_backward(self, gradients: Gradients | None) -> None:
        if gradients is not None:
            self._backward(KnownGradients.apply(gradients.collect(self._trained), *self._trained))

    def _backward(self, loss: Tensor) -> None:
        loss.register_hook(lambda _: self.after_replay([]))
        self._engine.backward(loss)

    def before_replay(self) -> bool:
        if not self._engine._running_engine_backward:
            raise UsageError("Under DeepSpeed, backpropagate with `engine.backward(loss)`.")
        return False

    def after_replay(self, unused: list[Tensor]) -> None:
        """Do what the hook on an output of `engine.forward` does. Accumulation depends on it."""
        self._engine._backward_prologue()


class Zero3(DeepSpeed):
    """One engine at ZeRO stage 3. Without an optimizer, it can only be evaluated.

    DeepSpeed reduces each micro-batch's gradient as it always does, so no rank holds a whole one.
    The shards are taken before they reach its optimizer, and are added up here. The optimizer gets
    their sum once all ranks have succeeded, so an error leaves it nothing to undo.
    """

    is_sharded = in_lockstep = takes_each_gradient = True

    def __init__(self, engine: Any, pools_statistics: bool) -> None:
        super().__init__(engine)
        self.hooked, self.summed_apart, self._sums = self._trained, (), ShardSums()
        self._optimizer: Any = engine.optimizer
        self._gatherer = getattr(self._optimizer, "parameter_offload", self._optimizer)
        self._has_optimizer = self._gatherer is not self._optimizer
        # DeepSpeed's list of the modules whose forward is running.
        self._running = sys.modules["deepspeed.runtime.zero.parameter_offload"].FWD_MODULE_STACK
        self._depth = len(self._running)
        self._borrowed: dict[nn.Module, dict[int, Tensor]] = {}
        self._diversion = ExitStack()  # While it is open, gradients go to the sums.
        self._refuse_unsupported(pools_statistics)

    def _refuse_unsupported(self, pools_statistics: bool) -> None:
        config, optimizer = self._engine._config.zero_config, self._optimizer
        is_training = self._has_optimizer and torch.is_grad_enabled()
        if not hasattr(self._gatherer, "release_backward_leftovers"):
            raise InexactError(
                "ZeRO-3 has not been shown exact with this version of DeepSpeed. Install DeepSpeed "
                "0.20 or later, or use ZeRO stage 2."
            )
        tables = (table for x in self._trained for table in leaf_hook_tables(x))
        packages = {getattr(hook, "__module__", "") for each in tables for hook in each.values()}
        offloads = filter(None, (config.offload_param, config.offload_optimizer))
        cases = {
            'exact BatchNorm (batch_norm="micro" works)': pools_statistics,
            "a hook on a parameter, which would see each micro-batch's gradient": (
                is_training and any(not name.startswith(PACKAGE) for name in packages)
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
        }
        refuse_any(cases, "ZeRO-3", ", or use ZeRO stage 2")

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """In here, calling the engine is calling its module, and gradients go to the sums."""
        optimizer = self._optimizer
        try:
            with shadowed(self._engine, forward=self._engine.module), self._diversion as stack:
                if self._has_optimizer:
                    # With a blank record of the backward pass, no replay is taken for its end.
                    blank = type(optimizer._backward_hook_state)()
                    stack.enter_context(shadowed(optimizer, _backward_hook_state=blank))
                    if any(bucket.params for bucket in optimizer.ipg_buckets.values()):
                        self.before_backward()  # They hold another term's gradient.
                    stack.enter_context(shadowed(optimizer, partition_grads=self._add))
                yield
        except BaseException:
            self._abandon()
            raise

    def before_forward(self) -> None:
        """Forget a forward that was cut short, and free what a backward pass has left gathered."""
        del self._running[self._depth :]
        self._gatherer.release_backward_leftovers()
        # DeepSpeed notes which other modules' weights a forward reads, and then expects those in
        # every call. The step's rollbacks would take the notes out again.
        for module in self._engine.module.modules():
            notes = getattr(module, "_external_params", {})
            self._borrowed.setdefault(module, {}).update(notes)
            notes.update(self._borrowed[module])

    def before_loss(self) -> RefusingShards:
        """Gather the small parameters and the outermost module's, such as a temperature."""
        self._gatherer.get_param_coordinator()._clean_inflight_param_registry()
        own = self._engine.module.parameters(recurse=False)
        gather_parameters([*own, *self._gatherer.persistent_parameters])
        return RefusingShards(
            _is_freed,
            "The loss reads a parameter that ZeRO-3 has sharded, so it sees an empty tensor. "
            "Compute that term in the model's forward, or make the parameter an attribute of the "
            "outermost module.",
        )

    def before_backward(self) -> None:
        """Reduce DeepSpeed's buckets, which can hold only one gradient of each parameter."""
        if self._has_optimizer:
            self._optimizer.overlapping_partition_gradients_reduce_epilogue()

    def after_backward(self, gradients: Gradients | None) -> None:
        self.before_backward()
        if gradients is not None:
            self._diversion.close()
            self._backward(torch.zeros((), device=self._engine.device, requires_grad=True).clone())

    def after_replay(self, unused: list[Tensor]) -> None:
        """Give the optimizer the sums, as if one backward pass had produced them."""
        from deepspeed.accelerator import get_accelerator

        super().after_replay(unused)
        with get_accelerator().stream(self._optimizer.reduce_and_partition_stream):
            for parameter in sorted(self._sums, key=attrgetter("ds_id")):
                total = self._sums.pop(parameter).to(self._engine.device)
                self._optimizer.partition_grads([parameter], [total])

    def _add(self, parameters: list[Any], shards: list[Tensor]) -> None:
        """Stands in for `partition_grads`. The sums lie where the optimizer's own shards do."""
        device = self._optimizer.grad_partitions_flat_buffer.device
        for parameter, shard in zip(parameters, shards, strict=True):
            # The padding also copies the shard out of DeepSpeed's bucket.
            padded = F.pad(shard.flatten(), (0, parameter.partition_numel() - shard.numel()))
            self._sums.add(parameter, padded.to(device, torch.float32))
            if parameter.grad is not None and parameter.grad.device.type != "cpu":
                parameter.grad.record_stream(torch.accelerator.current_stream())
            parameter.grad = None

    def _abandon(self) -> None:
        """After an error: drop the gradients that are on their way, and shard all parameters."""
        self._sums.clear()
        for bucket in self._optimizer.ipg_buckets.values() if self._has_optimizer else ():
            bucket.clear_params()
        for parameter in self._trained:
            parameter.grad = None
        for table in map(parameter_table, self._engine.module.modules()):
            if hasattr(table, "_in_forward"):
                table._in_forward = False
        self.before_forward()
        self._gatherer.partition_all_parameters()


def engine_among(modules: list[nn.Module], pools_statistics: bool) -> list[Wrapper]:
    engines: list[Any] = [module for module in modules if wrapped_module(module) is not None]
    if len(engines) > 1:
        raise InexactError(
            "One step cannot train several DeepSpeed engines, each with its own loss scale. "
            "Put the towers into one module, and give that to `deepspeed.initialize`."
        )
    return [
        Zero3(x, pools_statistics) if x.zero_optimization_partition_weights() else DeepSpeed(x)
        for x in engines
    ]


def wrapped_module(module: Any) -> nn.Module | None:
    """The model inside an engine, without its optimizer's copies of the weights; else None."""
    kind = getattr(sys.modules.get(PACKAGE), "DeepSpeedEngine", ())
    return module.module if isinstance(module, kind) else None


def gather_parameters(parameters: Iterable[Any]) -> None:
    """Make those whole that ZeRO-3 has sharded, until it next frees them. All ranks must call."""
    if missing := list(filter(_is_freed, dict.fromkeys(parameters))):
        missing[0].all_gather(param_list=missing)


def _is_freed(tensor: Any) -> bool:
    return hasattr(tensor, "ds_status") and tensor.ds_status.name == "NOT_AVAILABLE"
