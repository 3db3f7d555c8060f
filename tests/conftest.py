import gc
import os
import random

import numpy as np
import pytest
import torch

from tests.support import cuda_stand_in

# The suite runs in two worker processes.
torch.set_num_threads(1)
os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # Otherwise, importing lightly goes online.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(cuda_stand_in.absence)
    if item.get_closest_marker("card") and cuda_stand_in.runtime:
        pytest.skip("only a real card can run this")
    if item.get_closest_marker("stand_in") and not cuda_stand_in.runtime:
        pytest.skip("only the stand-in for a card counts this")


def pytest_collection_modifyitems(items):
    """Puts the longest files first, so that one worker is not left alone with them at the end."""
    items.sort(key=lambda x: x.path.parent.name != "parallel" and x.path.name != "test_trainers.py")


def pytest_collection_finish():
    """The tests import millions of objects, which each full garbage collection would visit."""
    gc.collect()
    gc.freeze()


def pytest_ignore_collect(collection_path):
    """The search for doctests would import the helpers, and one of them installs the stand-in."""
    return (collection_path.is_file() and not collection_path.name.startswith("test_")) or None
