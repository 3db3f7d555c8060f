"""Tests share code through helper modules, and only the examples' tests import an example."""

import ast

import pytest

from tests.support.paths import ROOT

FILES = sorted((ROOT / "tests").rglob("*.py"))
# An example is also importable by its bare name, once its folder is on the path.
EXAMPLES = {"examples", *(path.stem for path in (ROOT / "examples").iterdir())} - {"__pycache__"}


def imports(source, package):
    """The dotted name of everything that the source imports, as a list of its parts."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = list(package[: len(package) - node.level + 1]) if node.level else []
            base += node.module.split(".") if node.module else []
            yield from ([*base, alias.name] for alias in node.names)


def is_forbidden(parts, package):
    if parts[0] == "tests":
        return any(part.startswith(("test_", "checks_")) or part == "conftest" for part in parts)
    return parts[0] in EXAMPLES and package[:2] != ("tests", "examples")


def forbidden_imports(source, package):
    return [".".join(parts) for parts in imports(source, package) if is_forbidden(parts, package)]


def test_no_module_imports_a_test_a_conftest_or_an_example():
    found = {
        str(path): forbidden_imports(path.read_text(), path.relative_to(ROOT).parent.parts)
        for path in FILES
    }
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "from tests.engine.test_step import x",
        "from tests.parallel import checks_losses",
        "import tests.batchnorm.conftest",
        "from . import test_step",
        "def f():\n    from examples import clip",
        "import simclr",
    ],
)
def test_the_rule_catches(source):
    assert forbidden_imports(source, ("tests", "engine"))
