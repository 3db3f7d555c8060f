"""All trainers' checks in one module, so that the ranks import these libraries once."""

from tests.integrations.checks_lightning import *  # noqa: F403
from tests.integrations.checks_trainer import *  # noqa: F403
