"""What ``status()`` says after some models have trained briefly."""

import pytest

import mps_ports
from scvi_models import trained


@pytest.mark.filterwarnings("ignore")
def test_each_model_and_each_likelihood_has_a_row(simulate):
    pytest.importorskip("scvi", "1.3.1", reason="TOTALVI of scvi-tools 1.3.0 cannot train with torch 2.7 or later")
    with mps_ports.patch("scvi"):
        for name in ("SCANVI", "TOTALVI", "SOLO"):
            trained(name)
    work = {name.partition(": ")[2] for name in mps_ports.status() if name.startswith(("scvi fast", "scvi fallback"))}
    assert work == {
        "Inference",
        *(f"Training {name}" for name in ("SCANVI", "TOTALVI", "SOLO", "SCVI")),
        *(f"The likelihood log_{name}" for name in ("zinb_positive", "nb_positive", "mixture_nb")),
    }
