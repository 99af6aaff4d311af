"""A private name that upstream drops costs a fast path, and not the import."""

import pytest
from torch import nn
from torch.utils import _pytree

from mps_ports._core.fallback import NotCovered
from mps_ports._core.private import find_private, is_missing, require_attributes, require_private


def test_a_name_that_exists_is_found():
    found = find_private("torch.utils._pytree:tree_leaves")
    assert found is _pytree.tree_leaves
    assert not is_missing(found)
    require_private(found, nn.Module)
    require_attributes(nn.Linear(1, 1), "_parameters", "weight._version")


@pytest.mark.parametrize("path", ["torch.utils._pytree:gone", "torch._gone:name"])
def test_a_missing_name_fails_only_when_it_is_used(path):
    found = find_private(path)

    class Subclass(found):
        pass

    assert is_missing(found)
    assert not isinstance(object(), found)
    for use in (found, Subclass, lambda: require_private(nn.Module, found)):
        with pytest.raises(NotCovered, match=f"lacks {path.replace(':', '.')}"):
            use()


def test_a_missing_attribute_is_named():
    with pytest.raises(NotCovered, match=r"Linear lacks weight\._gone"):
        require_attributes(nn.Linear(1, 1), "weight._gone")
