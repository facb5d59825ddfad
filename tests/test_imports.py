"""The shape of the source: no circle of imports, and no two classes with one name."""

import ast
from collections import defaultdict
from pathlib import Path

import grimp
import pytest

PACKAGES = ["cdeite", "irregular_data", "solvers"]
ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def graph():
    """It counts imports inside functions and under TYPE_CHECKING too."""
    return grimp.build_graph(*PACKAGES, cache_dir=None)


@pytest.mark.parametrize("package", PACKAGES)
def test_no_module_is_in_a_circle(graph, package):
    circles = [
        (module, *chain)
        for module in sorted({package, *graph.find_descendants(package)})
        for imported in graph.find_modules_directly_imported_by(module)
        if imported != module and (chain := graph.find_shortest_chain(imported, module))
    ]
    assert circles == []


@pytest.mark.parametrize("package", PACKAGES)
def test_no_subpackage_is_in_a_circle_with_its_siblings(graph, package):
    parents = {package, *graph.find_descendants(package)}
    assert {cut for parent in parents for cut in graph.nominate_cycle_breakers(parent)} == set()


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for path in (path for package in PACKAGES for path in (ROOT / package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(str(path.relative_to(ROOT)))
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
