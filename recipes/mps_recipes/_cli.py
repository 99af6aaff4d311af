"""The table of recipes. Each imports its framework only when it runs."""

import typer

from .flywing.command import flywing
from .integration.command import scvi_integration
from .pointnet.command import pointnet_classification, pointnet_predict, pointnet_segmentation
from .slides.command import cell2location
from .yolox_demo.command import yolox_demo
from .yolox_eval.command import yolox_eval
from .yolox_export.command import yolox_export
from .yolox_train.command import yolox_train

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(cell2location)
app.command("lymph-node", help="The cell2location command, under the name of its tutorial.")(cell2location)
app.command()(scvi_integration)
app.command()(flywing)
app.command()(pointnet_classification)
app.command()(pointnet_segmentation)
app.command()(pointnet_predict)
app.command()(yolox_demo)
app.command()(yolox_train)
app.command()(yolox_eval)
app.command()(yolox_export)


@app.callback()
def recipes() -> None:
    """Run an upstream tutorial through its port, on the tutorial's data or on your own."""
