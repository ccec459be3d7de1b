"""Other libraries' private names stay in `_backends`, and a feature's private files stay inside that feature."""

import ast
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "toolkit"
SOURCES = sorted(PACKAGE.rglob("*.py"))
BACK_ENDS = sorted(path for path in (PACKAGE / "_backends").rglob("*.py") if path.stem != "__init__")
FEATURES = {path.name for path in PACKAGE.iterdir() if (path / "__init__.py").exists() and path.name[0] != "_"}
# A named tuple's methods are public, and the two hooks are `InitTrackerMeta`'s own protocol.
PUBLIC_DESPITE_THE_UNDERSCORE = {"_asdict", "_fields", "_replace", "_pre_init", "_post_init"}
LOOK_UPS = {"getattr", "hasattr", "setattr", "delattr", "attrgetter", "methodcaller", "import_module"}


def is_private(name):
    return bool(re.fullmatch(r"_(?!_.*__$)\w+", name)) and name not in PUBLIC_DESPITE_THE_UNDERSCORE


def imports_of(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def is_namespace(node):
    """Whether this is `vars(x)` or `x.__dict__`."""
    return ast.unparse(node).startswith("vars(") or getattr(node, "attr", None) == "__dict__"


def names_given_as_text(node):
    if isinstance(node, ast.Call):
        function = node.func
        is_look_up = getattr(function, "id", getattr(function, "attr", None)) in LOOK_UPS
        if is_look_up or (isinstance(function, ast.Attribute) and is_namespace(function.value)):
            return node.args
    elif isinstance(node, ast.Subscript) and is_namespace(node.value):
        return [node.slice]
    elif isinstance(node, ast.Compare) and is_namespace(node.comparators[0]):
        return [node.left]
    return []


def foreign_private_names(code):
    tree = ast.parse(code)
    found = [name for name in imports_of(tree) if not name.startswith(("toolkit.", "__future__."))]
    own_methods = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()"):
            found.append(node.attr)
        found += [text.value for text in names_given_as_text(node) if isinstance(getattr(text, "value", None), str)]
    return [name for name in found if any(map(is_private, name.split("."))) and name not in own_methods]


def private_imports_from_features(code, home):
    found = []
    for name in imports_of(ast.parse(code)):
        package, feature, inside, *_ = [*name.split("."), "", ""]
        if package == "toolkit" and feature in FEATURES - {home} and is_private(inside):
            found.append(name)
    return found


def home_of(path):
    return path.relative_to(PACKAGE).parts[0]


def test_private_names_of_other_libraries_are_only_in_the_back_ends():
    outside = [path for path in SOURCES if home_of(path) != "_backends"]
    found = {path.relative_to(PACKAGE).as_posix(): foreign_private_names(path.read_bytes()) for path in outside}
    assert len(found) > len(FEATURES)
    assert {path: names for path, names in found.items() if names} == {}


def test_no_private_file_of_a_feature_is_imported_from_outside_it():
    found = {str(path): private_imports_from_features(path.read_bytes(), home_of(path)) for path in SOURCES}
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize("path", BACK_ENDS, ids=lambda path: path.stem)
def test_each_back_end_names_the_versions_that_it_was_run_on(path):
    assert re.search(r"^Run on .*\d", ast.get_docstring(ast.parse(path.read_bytes())), re.MULTILINE)


@pytest.mark.parametrize(
    "code",
    [
        "module._modules",
        "self.model._modules",
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
        "from torch.nn.modules.module import _global_forward_hooks",
        "getattr(model, '_tp_size', 1)",
        "vars(module)['_handle']",
        "module.__dict__.get('_handle')",
        "'_handle' in vars(module)",
        "importlib.import_module('huggingface_hub.utils._xet')",
    ],
)
def test_each_way_to_a_private_name_is_noticed(code):
    assert len(foreign_private_names(code)) == 1


@pytest.mark.parametrize("code", ["from toolkit.flops._window import Window", "from toolkit.flops import _window"])
def test_an_import_of_a_private_file_is_noticed(code):
    assert private_imports_from_features(code, "params") != []
    assert private_imports_from_features(code, "flops") == []
