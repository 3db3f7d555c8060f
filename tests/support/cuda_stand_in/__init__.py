"""Makes "cuda" a working device on a machine without a card.

`runtime.cpp` stands in for the CUDA runtime, and `kernels.py` lends the CPU's kernels to the
device. torch's allocators, streams, events, generator, autocast and autograd thread are the real
ones. Arithmetic and time are not, and there is no Triton, NCCL, CUDA graph or cuDNN RNN.

It must be installed before torch is imported, which `pytest -p tests.support.cuda_stand_in.plugin`
does.
"""

import ctypes
import importlib
import importlib.util
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

runtime = None  # The library, once it is in use.
absence = "there is no card; `make test-cuda` runs these on a stand-in"


class Unavailable(Exception):
    """Why the stand-in cannot be built here."""


def counter(name):
    """One of the `card_*` numbers in `runtime.cpp`, as an object with a `value`."""
    return ctypes.c_long.in_dll(runtime, f"card_{name}")


def install():
    """Does nothing where there is a card. If it fails, `absence` says why."""
    global runtime, absence
    assert "torch" not in sys.modules, "torch has already bound the real CUDA runtime."
    if _has_card():
        return
    with tempfile.TemporaryDirectory() as directory:
        try:
            runtime = ctypes.CDLL(_build(Path(directory, "libcuda.so.1")), ctypes.RTLD_GLOBAL)
        except Unavailable as reason:
            absence = f"there is no card, and the stand-in {reason}"
            return
    importlib.import_module(f"{__name__}.kernels").register(runtime.card_launch)


def _has_card():
    program = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 0


def _build(target):
    packages = Path(importlib.util.find_spec("torch").origin).parents[1]
    headers = [path.parent for path in packages.glob("nvidia/*/include/driver_types.h")]
    if sys.platform != "linux" or not headers:
        raise Unavailable("needs Linux, and PyPI's wheel of torch with CUDA")
    if not shutil.which("g++"):
        raise Unavailable("needs g++")
    headers.append(packages / "triton/backends/nvidia/include")  # It has what the others include.
    options = ["-std=c++17", "-O1", "-shared", "-fPIC", f"-Wl,-soname,{target.name}"]
    source = Path(__file__).with_name("runtime.cpp")
    command = ["g++", *options, *(f"-I{path}" for path in headers), "-o", target, source]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise Unavailable(f"does not compile: {done.stderr}")
    return str(target)
