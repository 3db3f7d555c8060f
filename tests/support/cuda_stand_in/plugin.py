"""Importing this installs the stand-in. pytest imports a plugin before any test imports torch."""

from tests.support import cuda_stand_in

cuda_stand_in.install()
