"""The public names of each release keep their signatures, and pickles that hold them still load.

released/api.json has the signature of each released function, and of each of our methods of a released class.
"""

import importlib
import inspect
import json
import pickle
import re
from inspect import Parameter
from pathlib import Path

import pytest

import released
from helpers import needs, python
from mps_ports._core.patching import PORTS

API = json.loads((Path(__file__).parent / "released" / "api.json").read_text())
PICKLED_PACKAGES = ["mps_ops", "mps_ports", *(f"mps_ports.{port}" for port in PORTS if PORTS[port])]
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def parse(signature):
    return inspect.signature(eval(f"lambda {signature[1:-1]}: None"))


def breaks(old, new):
    """Return the names of the parameters through which a call that fitted ``old`` would not fit ``new``."""
    broken = []
    new_positional = [parameter.name for parameter in new.parameters.values() if parameter.kind in POSITIONAL]
    new_kinds = {parameter.kind for parameter in new.parameters.values()}
    for position, (name, parameter) in enumerate(old.parameters.items()):
        now = new.parameters.get(name)
        if parameter.kind in VARIADIC:
            kept = parameter.kind in new_kinds
        else:
            in_place = parameter.kind not in POSITIONAL or new_positional[position : position + 1] == [name]
            by_name = now is not None and now.kind is not Parameter.POSITIONAL_ONLY
            kept = in_place and by_name and parameter.default in (Parameter.empty, now.default)
        if not kept:
            broken.append(name)
    added = [parameter for name, parameter in new.parameters.items() if name not in old.parameters]
    return broken + [p.name for p in added if p.default is Parameter.empty and p.kind not in VARIADIC]


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        ("(x, k=1, extra=0, *, flip=False, other=2, **options)", []),
        ("(x, k=2, *, flip=False)", ["k"]),
        ("(x, extra=0, k=1, *, flip=False)", ["k"]),
        ("(x, k=1, *, flipped)", ["flip", "flipped"]),
    ],
)
def test_a_changed_signature_is_found(new, broken):
    assert breaks(parse("(x, k=1, *, flip=False)"), parse(new)) == broken


def marks_for(module):
    port = module.removeprefix("mps_ports.")
    return [needs(port)] if port in PORTS else []


@pytest.mark.parametrize(
    ("module", "name"), [pytest.param(module, name, marks=marks_for(module)) for module in API for name in API[module]]
)
def test_each_released_name_keeps_its_signature(module, name):
    if name == "Detector":
        pytest.importorskip("yolox.config")
    recorded = API[module][name]
    current = getattr(importlib.import_module(module), name)
    if "signature" in recorded:
        assert breaks(parse(recorded["signature"]), inspect.signature(current)) == []
    for method, signature in recorded.get("methods", {}).items():
        function = getattr(current, method)
        # A wrapper shows the signature of the installed upstream release, which is not ours to keep.
        if inspect.unwrap(function).__module__.startswith("mps_"):
            assert breaks(parse(signature), inspect.signature(function)) == [], method


@released.EACH_VERSION
@pytest.mark.parametrize("package", [pytest.param(name, marks=marks_for(name)) for name in PICKLED_PACKAGES])
def test_a_pickled_function_or_class_loads_as_todays(version, package):
    if package == "mps_ports.yolox":
        pytest.importorskip("yolox.config")
    pickles = pickle.loads(released.read(version, "names/public.pickle.xz"))
    loaded = {name: pickle.loads(data) for (module, name), data in pickles.items() if module == package}
    assert loaded
    assert loaded == {name: getattr(importlib.import_module(package), name) for name in loaded}


@released.EACH_VERSION
def test_a_pickled_status_loads(version):
    status = pickle.loads(released.read(version, "names/status.pickle.xz"))
    assert re.search(r"^pyg +not patched", repr(status), re.MULTILINE)


def test_an_old_pickle_loads_before_anything_is_imported():
    code = """if True:
        import lzma, pickle, sys
        pickles = pickle.load(lzma.open(sys.argv[1]))
        names = ("mps_ports", "patch"), ("mps_ops", "KernelFallbackWarning"), ("mps_ops", "fps")
        print([pickle.loads(pickles[module, name]) is getattr(sys.modules[module], name) for module, name in names])
    """
    result = python("-c", code, released.path(1, "names/public.pickle.xz"))
    assert result.stdout.strip() == "[True, True, True]", result.stderr
