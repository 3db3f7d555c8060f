"""DeepSpeed up to ZeRO-2, where every rank has whole parameters.

Its hooks reduce and free a gradient as soon as it arrives. So the engine is set aside while the
micro-batches run, and gets their sum in one `engine.backward`.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from gradcache._compat import hooks_removed
from gradcache._errors import InexactError, UsageError
from gradcache._parallel.handover import loss_with_gradients
from gradcache._process import shadowed
from gradcache._ranks.wrapper import Wrapper
from gradcache._state.gradients import Gradients


class DeepSpeed(Wrapper):
    """One DeepSpeed engine."""

    def __init__(self, engine: Any) -> None:
        self._engine, self.roots = engine, [engine]
        for case, applies in {
            "pipeline, tensor, sequence or expert parallelism": (
                engine.pipeline_parallelism or engine.mpu is not None or engine.has_moe_layers
            ),
            "`torch_autocast` or `fp16.auto_cast`": (
                engine.torch_autocast_enabled() or engine.fp16_auto_cast()
            ),
            "DeepCompile": engine.is_deepcompile_enabled(),
        }.items():
            if applies:
                raise InexactError(
                    f"Under DeepSpeed, replays cannot be combined with {case}. Use ZeRO without "
                    "it, or FSDP2 (torch.distributed.fsdp.fully_shard)."
                )
        self._parameters = [p for p in engine.module.parameters() if p.requires_grad]
        self._owned = set(engine.module.parameters())
        self.process_group = engine.data_parallel_group
        self.scales_loss = engine.fp16_enabled()

    def owns(self, leaf: Tensor) -> bool:
        return leaf in self._owned

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """In here, calling the engine is calling the module inside it."""
        module = self._engine.module
        with shadowed(self._engine, forward=module), hooks_removed([module], "deepspeed"):
            yield

    def scale(self, loss: Tensor) -> Tensor:
        """What `engine.backward` would differentiate."""
        loss = loss / self._engine.gradient_accumulation_steps()
        return self._engine.scale(loss) if self.scales_loss else loss

    def summed_apart(self) -> list[Tensor]:
        refuse_step_under_accelerate()
        return self._parameters

    def reduce(self, gradients: Gradients) -> None:
        loss = loss_with_gradients(self._parameters, gradients.collect(self._parameters))
        loss.register_hook(lambda _: self.after_replay([]))
        self._engine.backward(loss)

    def before_replay(self) -> bool:
        if not self._engine._running_engine_backward:
            raise UsageError("Under DeepSpeed, backpropagate with `engine.backward(loss)`.")
        return False

    def after_replay(self, unused: list[Tensor]) -> None:
        """Do what the hook on an output of `engine.forward` does. Accumulation depends on it."""
        self._engine._backward_prologue()


def find_engine(modules: list[nn.Module]) -> Any:
    """The one engine among these modules, or None."""
    engines = [module for module in modules if wrapped_module(module) is not None]
    if len(engines) > 1:
        raise InexactError(
            "One step cannot train several DeepSpeed engines, each with its own loss scale. "
            "Put the towers into one module, and give that to `deepspeed.initialize`."
        )
    return engines[0] if engines else None


def refuse_step_under_accelerate() -> None:
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    if state is not None and state._shared_state.get("distributed_type") == "DEEPSPEED":
        raise UsageError(
            "Accelerate updates a DeepSpeed model inside `accelerator.backward`, so after "
            "`step` nothing would. Use `accelerator.backward(cached_loss(...))`."
        )


def wrapped_module(module: Any) -> nn.Module | None:
    """The model inside an engine, without its optimizer's copies of the weights; else None."""
    kind = getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", ())
    return module.module if isinstance(module, kind) else None
