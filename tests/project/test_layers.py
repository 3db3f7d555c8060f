"""The package's structure, as docs/architecture.md describes it."""

import ast
import re
from pathlib import Path

import gradcache

PACKAGE = Path(gradcache.__file__).parent
FILES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}

# From the bottom up. A part may import only those that come before it.
FOUNDATIONS = "_errors _tree _compat _tensors _process _cudagraphs _precision _random _options"
FOUNDATIONS += " _calling _graphs _reachable _memory _state"
ENGINE = "_distributed _inputs _cache _encoder _tower _transaction _backward _engine"
FEATURES = "_batchnorm _audit _checks _objective"
ENTRY_POINTS = "_arguments _assembly _autosize _step _deferred _verify"
LAYERS = f"{FOUNDATIONS} {ENGINE} {FEATURES} {ENTRY_POINTS} losses __init__ integrations".split()


def part_of(path):
    return path.parts[0].removesuffix(".py")


def nodes(kind, outside=()):
    for path, tree in FILES.items():
        if not str(path).startswith(outside):
            yield from ((path, node) for node in ast.walk(tree) if isinstance(node, kind))


def imports():
    """Pairs of a file and a top-level part that it imports."""
    for path, node in nodes(ast.ImportFrom):
        assert node.level == 0, path
        package, _, rest = node.module.partition(".")
        if package == "gradcache":
            names = [rest.split(".")[0]] if rest else [alias.name for alias in node.names]
            yield from ((path, name if name in LAYERS else "__init__") for name in names)
    for path, node in nodes(ast.Import):
        assert not any(alias.name.startswith("gradcache") for alias in node.names), path


def test_imports_go_down_only():
    assert set(map(part_of, FILES)) == set(LAYERS)
    upward = [(p, to) for p, to in imports() if LAYERS.index(to) > LAYERS.index(part_of(p))]
    assert upward == []


def test_the_losses_do_not_import_the_engine():
    used = {to for path, to in imports() if part_of(path) == "losses"}
    assert used <= {*FOUNDATIONS.split(), "_distributed", "losses"}


def test_few_files_reach_for_private_members():
    own = {node.name for _, node in nodes((ast.FunctionDef, ast.ClassDef))}
    own |= {n.id for _, n in nodes(ast.Name) if isinstance(n.ctx, ast.Store)}
    own |= {n.attr for _, n in nodes(ast.Attribute) if ast.unparse(n.value) == "self"}
    own |= {"_replace"}  # A named tuple's, which is public.
    allowed = "_compat", "integrations"
    allowed += "_distributed/_compat", "_distributed/deepspeed", "_distributed/others"
    names = [(path, node.attr) for path, node in nodes(ast.Attribute, allowed)]
    for path, node in nodes(ast.ImportFrom, allowed):
        if not node.module.startswith("gradcache"):
            parts = [*node.module.split("."), *(alias.name for alias in node.names)]
            names += [(path, name) for name in parts]
    assert [(p, name) for p, name in names if re.match("_[^_]", name) and name not in own] == []


def test_the_package_stays_out_of_the_interpreter():
    hacks = r"ctypes|set(profile|trace)\b|get_objects|frame\.clear|cell_contents =|sys\.std"
    assert [path for path in FILES if re.search(hacks, (PACKAGE / path).read_text())] == []


def test_the_package_does_not_grow():
    """To add to it, make room. Lower these numbers whenever it shrinks."""
    assert len(FILES) <= 131
    assert sum((PACKAGE / path).read_text().count("\n") for path in FILES) <= 22_999
