"""What ``patch("scvi")`` changes."""

from .._changes import Change, Rebind
from ._models import Cell2locationMPS, RegressionModelMPS


def table() -> list[Change]:
    return [Rebind(port._upstream, port) for port in (Cell2locationMPS, RegressionModelMPS)]
