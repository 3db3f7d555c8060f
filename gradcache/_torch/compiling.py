"""Switches `torch.compile` off for a while, in a way that several threads can share."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from gradcache._cleanup import SharedSetting


def _get() -> Any:
    return sys.modules["torch._dynamo.eval_frame"]._stance


def _set(stance: Any) -> None:
    module = sys.modules["torch._dynamo.eval_frame"]
    module._set_stance(module.DynamoStance(stance) if isinstance(stance, str) else stance)


_EAGER = SharedSetting(_get, _set, "force_eager")


def eagerly() -> AbstractContextManager[None]:
    return _EAGER.held() if "torch._dynamo.eval_frame" in sys.modules else nullcontext()
