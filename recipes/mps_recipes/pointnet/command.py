"""The options of ``mps-recipes pointnet-classification``, ``pointnet-segmentation`` and ``pointnet-predict``.

The frameworks are imported inside the commands, so that ``--help`` is quick and works without them.
"""

from pathlib import Path
from typing import Annotated

from typer import Option

from mps_ports.support import require

from .._shared.imports import lasting_imports
from .._shared.limits import MAX_BATCH_SIZE, MAX_EPOCHS, MAX_POINTS
from .._shared.options import Device, Out, Quick, Resume, Seed, with_given

BatchSize = Annotated[
    int | None, Option(min=2, max=MAX_BATCH_SIZE, help="Shapes in a batch.", show_default="the example's")
]
Epochs = Annotated[
    int | None, Option(min=1, max=MAX_EPOCHS, help="Passes over the training set.", show_default="the example's")
]
Columns = Annotated[
    str | None,
    Option(
        help="The columns of a table with x, y, z and, to segment, nx, ny, nz and the part, as in CX,CY,CZ or 3-5.",
        show_default="by name",
    ),
]


def _require_frameworks() -> None:
    """Raise an error that names the cause if a package is missing, or if this torch is too new for PyG."""
    require("pyg", "pandas", "pyarrow", "torch_geometric", "trimesh")
    import mps_ports.pyg  # noqa: F401  (importing it makes the second check)


def pointnet_classification(
    quick: Quick = False,
    device: Device = None,
    out: Out = None,
    seed: Seed = 0,
    data: Annotated[
        Path | None, Option(exists=True, file_okay=False, help="A folder of meshes or clouds for each class.")
    ] = None,
    epochs: Epochs = None,
    batch_size: BatchSize = None,
    points: Annotated[
        int | None, Option(min=16, max=MAX_POINTS, help="Points sampled from each shape.", show_default="1024")
    ] = None,
    columns: Columns = None,
    resume: Resume = False,
) -> None:
    """Classify shapes with PointNet++, by default those of ModelNet10."""
    with lasting_imports():
        _require_frameworks()
        from .._shared.run import Run
        from .._shared.text import listed
        from . import classification
        from .training import OUTPUTS

    defaults = classification.QUICK if quick else classification.EXAMPLE
    with Run(
        "pointnet-classification", quick=quick, device=device, out=out, seed=seed, inputs=[data], outputs=OUTPUTS
    ) as run:
        settings = with_given(defaults, epochs=epochs, batch_size=batch_size, points=points, columns=listed(columns))
        classification.main(run, data, settings, resume)


def pointnet_segmentation(
    quick: Quick = False,
    device: Device = None,
    out: Out = None,
    seed: Seed = 0,
    data: Annotated[
        Path | None,
        Option(exists=True, file_okay=False, help="ShapeNet's part benchmark, or a folder laid out like it."),
    ] = None,
    category: Annotated[str, Option(help="A category of ShapeNet, or a folder's name in --data.")] = "Airplane",
    epochs: Epochs = None,
    batch_size: BatchSize = None,
    columns: Columns = None,
    resume: Resume = False,
) -> None:
    """Segment shapes into parts with PointNet++, by default ShapeNet's airplanes."""
    with lasting_imports():
        _require_frameworks()
        from .._shared.run import Run
        from .._shared.text import listed
        from . import segmentation
        from .training import OUTPUTS

    defaults = segmentation.QUICK if quick else segmentation.EXAMPLE
    with Run(
        "pointnet-segmentation", quick=quick, device=device, out=out, seed=seed, inputs=[data], outputs=OUTPUTS
    ) as run:
        settings = with_given(defaults, epochs=epochs, batch_size=batch_size, columns=listed(columns))
        segmentation.main(run, data, category, settings, resume)


def pointnet_predict(
    model: Annotated[Path, Option(exists=True, dir_okay=False, help="The checkpoint.pt of a PointNet++ recipe.")],
    data: Annotated[Path, Option(exists=True, help="A mesh or a cloud, or a folder of them.")],
    device: Device = None,
    out: Out = None,
    seed: Seed = 0,
    columns: Annotated[
        str | None,
        Option(help="The columns of a table with x, y, z and, to segment, nx, ny, nz.", show_default="as in training"),
    ] = None,
    points: Annotated[
        int | None,
        Option(min=1, max=MAX_POINTS, help="The training's points a shape, if an older checkpoint lacks it."),
    ] = None,
) -> None:
    """Predict each shape's class, or each point's part, with a trained PointNet++."""
    with lasting_imports():
        _require_frameworks()
        from .._shared.run import Run
        from . import prediction

    inputs, outputs = [model, data], [prediction.PREDICTIONS]
    with Run("pointnet-predict", quick=False, device=device, out=out, seed=seed, inputs=inputs, outputs=outputs) as run:
        prediction.main(run, model, data, points, columns)
