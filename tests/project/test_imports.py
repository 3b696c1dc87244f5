"""The package's modules depend on each other in one direction only, and planning has no effects."""

import ast
from pathlib import Path

import autofit

ROOT = Path(autofit.__file__).parent
MODULES = {
    path.relative_to(ROOT).with_suffix("").parts[: -1 if path.stem == "__init__" else None]: path
    for path in ROOT.rglob("*.py")
}


def imports_of(module):
    """Its own package's modules as tuples, and other packages by name. Also those inside functions or for types."""
    package = module if MODULES[module].stem == "__init__" else module[:-1]
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (each.name.partition(".")[0] for each in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]
        elif isinstance(node, ast.ImportFrom):
            base = (*package[: len(package) + 1 - node.level], *filter(None, (node.module or "").split(".")))
            yield from ((*base, each.name) if (*base, each.name) in MODULES else base for each in node.names)


IMPORTS = {module: set(imports_of(module)) - {module} for module in MODULES}


def reached_from(module):
    found, waiting = set(), [module]
    while waiting:
        new = IMPORTS.get(waiting.pop(), set()) - found
        found |= new
        waiting += new
    return found


def test_no_module_leads_back_to_itself():
    assert not [module for module in MODULES if module in reached_from(module)]


def test_planning_reaches_neither_mxnet_nor_files_threads_or_signals():
    reached = set().union(*(reached_from(module) for module in MODULES if module[:1] == ("planning",)))
    assert "numpy" in reached and reached.isdisjoint({"mxnet", "os", "pathlib", "threading", "signal", "ctypes"})
