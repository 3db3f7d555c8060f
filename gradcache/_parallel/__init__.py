"""A step on several ranks.

The convention is DDP's: the mean of the ranks' gradients is the gradient. Wrappers are set aside
while the micro-batches run. That mean is taken once, when all ranks are known to have succeeded.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gradcache._errors import InexactError
from gradcache._model.batch_statistics import may_use_batch_statistics, without_sync_batch_norm
from gradcache._model.graphs import is_freed
from gradcache._model.reach import Reach
from gradcache._parallel import averaging, ddp
from gradcache._parallel.deepspeed import Engine
from gradcache._parallel.fsdp1 import Flattened
from gradcache._parallel.fsdp2 import Sharded
from gradcache._process_group import Group
from gradcache._state.gradients import Gradients


class Ranks:
    """The wrappers that a call reaches, and the ranks that take part in it. Often none."""

    def __init__(self, model: Any, forward: Any, loss_fn: Any, pool_statistics: bool) -> None:
        self.wrappers: list[DistributedDataParallel] = []
        self.enclosing: DistributedDataParallel | None = None  # Whose forward this call is inside.
        self.sharded: Sharded | Flattened | None = None
        self.engine: Engine | None = None
        self.group: Group | None = None
        self._is_alone = Group.is_alone()
        self._device_index: int | None = None
        self._found: set[Tensor] = set()  # In an order that is the same on all ranks.
        self._unsynced: list[nn.Module] = []
        if not (dist.is_available() and dist.is_initialized()):
            return
        reach = Reach(model, forward, loss_fn)
        self._found = set(reach.leaves)
        self._find_wrappers(reach, pool_statistics and may_use_batch_statistics(reach))
        if self._is_alone or not pool_statistics:
            self._unsynced = reach.modules  # SyncBatchNorm would wait in every micro-batch.
        self.group = next(filter(None, self._groups(reach.modules, pool_statistics)), None)
        if self.group and (kind := self.group.device.type) != "cpu":
            # Messages go through the current device, which a script may have left at 0.
            devices = (leaf.device for leaf in reach.leaves if leaf.device.type == kind)
            self._device_index = next((device.index for device in devices), None)

    def _find_wrappers(self, reach: Reach, pools: bool) -> None:
        self.enclosing = DistributedDataParallel._get_active_ddp_module()
        modules = dict.fromkeys([*reach.modules, self.enclosing])
        self.wrappers = [m for m in modules if isinstance(m, DistributedDataParallel)]
        for wrapper in self.wrappers:
            ddp.refuse_unsupported(wrapper)
            if torch.is_grad_enabled() and not self._is_alone:
                ddp.make_dynamic(wrapper)
        fsdp1, fsdp2 = (kind.among(reach.modules, pools) for kind in (Flattened, Sharded))
        self.sharded, self.engine = fsdp1 or fsdp2, Engine.among(reach.modules)
        kinds = sum(map(bool, (fsdp1, fsdp2, self.engine, self.wrappers)))
        if (fsdp1 or self.engine) and kinds > 1:
            raise InexactError(
                "FSDP1 and DeepSpeed cannot share a step with another kind of wrapper. Wrap all "
                "towers in the same way."
            )
        if self.sharded and self._is_alone:
            raise InexactError(
                'FSDP needs all ranks for every forward, but `verify` and split(batch, "auto") try '
                "the model on one. Use them on an unsharded copy."
            )

    def _groups(self, modules: list[nn.Module], pool_statistics: bool) -> Iterator[Group | None]:
        """Validation under DDP involves no other rank, unless the loss does."""
        if self.sharded:
            yield Group.of(self.sharded.process_group)
        for wrapper in filter(None, (*self.wrappers, self.engine)):
            yield Group.of(wrapper.process_group) if torch.is_grad_enabled() else None
        for module in modules:
            if callable(spanned := getattr(type(module), "_ranks", None)):  # One of our losses.
                yield spanned(module)
            if isinstance(module, nn.SyncBatchNorm) and pool_statistics and module.training:
                yield Group.of(module.process_group)

    @property
    def is_parallel(self) -> bool:
        return bool(self.group or self.wrappers or self.sharded or self.engine)

    @property
    def in_lockstep(self) -> bool:
        """Whether every forward and backward communicates, so all ranks must make equally many."""
        return self.sharded is not None and not self.sharded.is_gathered

    @property
    def _hands_over(self) -> bool:
        return self.engine is not None and not self._is_alone and torch.is_grad_enabled()

    def owns(self, leaf: Tensor) -> bool:
        """Whether FSDP or DeepSpeed takes care of this leaf's gradient."""
        return any(wrapper and wrapper.owns(leaf) for wrapper in (self.sharded, self.engine))

    def sums_itself(self, leaf: Tensor) -> bool:
        """Whether a wrapper takes this leaf's gradient away after each backward pass."""
        return isinstance(self.sharded, Flattened) and self.sharded.owns(leaf)

    def is_sharded(self, leaf: Tensor) -> bool:
        is_owned = self.sharded is not None and self.sharded.owns(leaf)
        return is_owned or hasattr(leaf, "device_mesh") or is_freed(leaf)

    def scale(self, loss: Tensor) -> Tensor:
        """As the wrapper that will get the gradient would."""
        return self.engine.scale(loss) if self.engine and self._hands_over else loss

    @contextmanager
    def together(self) -> Iterator[None]:
        with self._on_device(), nullcontext() if self.group is None else self.group.together():
            yield

    def _on_device(self) -> Any:
        return torch.accelerator.device_index(self._device_index)

    def meet(self, place: str, *numbers: int) -> list[list[int]]:
        return [list(numbers)] if self.group is None else self.group.meet(place, *numbers)

    def before_forward(self, has_work: bool = True) -> bool:
        """In lockstep, wait for the others. Returns whether any rank has work."""
        if self.sharded is None or self.sharded.is_gathered:
            return has_work
        self.sharded.settle()
        return any(row[0] for row in self.meet("a forward", has_work))

    def before_backward(self) -> None:
        if self.in_lockstep:
            self.meet("a backward")

    @contextmanager
    def aside(self) -> Iterator[None]:
        """In here, calling a wrapper is calling the module inside it."""
        with self._on_device(), ExitStack() as stack:
            for wrapper in self.wrappers:
                stack.enter_context(ddp.bypassed(wrapper))
            if self.sharded:
                stack.enter_context(self.sharded.managed())
            if self.engine:
                stack.enter_context(self.engine.bypassed())
            if self._unsynced:
                stack.enter_context(without_sync_batch_norm(self._unsynced))
            yield

    def begin_step(self, gradients: Gradients) -> None:
        """DeepSpeed gets the sum of the replays from `reduce`, and nothing before."""
        if self.engine and self._hands_over:
            self.engine.refuse_accelerate()
            gradients.divert(self.engine.parameters)

    def as_output(self, loss: Tensor) -> Tensor:
        """For a loss that is backpropagated later: DDP reduces then, as after its own forward."""
        for wrapper in filter(ddp.can_reduce, self.wrappers):
            if wrapper is not self.enclosing:
                loss = ddp.as_output(wrapper, loss)
        return loss

    def reduce_outside(self, leaves: list[Tensor], is_disarmed: bool = False) -> list[Tensor]:
        """The rest of what `as_output` leaves to the wrappers. Returns what no rank has used."""
        unused = averaging.align(self.group, leaves, self._found)
        outside = self._outside(leaves, is_disarmed)
        averaging.average(self.group, [leaf.grad for leaf in outside if leaf.grad is not None])
        return unused

    def reduce(self, leaves: list[Tensor], gradients: Gradients) -> None:
        """Average the gradients, unless the user has switched that off in order to accumulate."""
        syncs = all(wrapper.require_backward_grad_sync for wrapper in self.wrappers)
        syncs = syncs and not self._is_alone and (self.sharded is None or self.sharded.syncs)
        unused = averaging.align(self.group, leaves, self._found) if syncs else []
        if self.sharded:
            self.sharded.finish()
        if not syncs:
            return
        for wrapper in filter(ddp.can_reduce, self.wrappers):
            ddp.reduce(wrapper)
        for leaf in unused:
            leaf.grad = None  # DDP leaves zeros, and weight decay would act on those.
        if self.engine:
            self.engine.backward(gradients.collect(self.engine.parameters))
        outside = [leaf.grad for leaf in self._outside(leaves) if leaf.grad is not None]
        averaging.average(self.group, outside + gradients.set_aside(leaves))

    def _outside(self, leaves: list[Tensor], is_disarmed: bool = False) -> list[Tensor]:
        """The leaves that no wrapper averages, such as the loss's."""
        wrappers = filter(ddp.can_reduce, [] if is_disarmed else self.wrappers)
        inside = {leaf for wrapper in wrappers for leaf in ddp.registered(wrapper)}
        ignored = {p for wrapper in self.wrappers for p in ddp.ignored(wrapper)}
        return [x for x in leaves if not (x in inside or x in ignored or self.owns(x))]
