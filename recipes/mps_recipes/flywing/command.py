"""The options of ``mps-recipes flywing``."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from .._shared.imports import lasting_imports
from .._shared.limits import MAX_BATCH_SIZE, MAX_EPOCHS
from .._shared.options import Device, Out, Quick, Resume, Seed, with_given


def _parse_patch_size(text: str) -> tuple[int, ...]:
    parts = [part.strip() for part in text.split(",")]
    sizes = tuple(int(part) if part.isdecimal() else 0 for part in parts)
    if len(sizes) not in (2, 3) or not all(size > 0 and size % 4 == 0 for size in sizes) or sizes[-1] != sizes[-2]:
        raise typer.BadParameter(
            "give Z,Y,X or Y,X as multiples of 4, with Y and X equal, such as 16,64,64", param_hint="--patch-size"
        )
    # So small a patch would need more of its pixels masked than CAREamics allows.
    if sizes == (4, 4):
        raise typer.BadParameter("a 2-D patch must be at least 8,8", param_hint="--patch-size")
    return sizes


def flywing(
    quick: Quick = False,
    device: Device = None,
    out: Out = None,
    seed: Seed = 0,
    stack: Annotated[
        Path | None,
        Option(exists=True, help="A TIFF file (ImageJ, OME or plain), a zip with one or, with --model, a folder."),
    ] = None,
    model: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="A model.ckpt to denoise with, in place of training.")
    ] = None,
    axes: Annotated[
        str | None, Option(help="The file's axes, from T, Z, C, Y and X, such as ZYX.", show_default="its metadata")
    ] = None,
    patch_size: Annotated[
        str | None, Option(help="Z,Y,X, or Y,X to denoise slice by slice.", show_default="16,64,64 or what fits")
    ] = None,
    batch_size: Annotated[
        int | None, Option(min=1, max=MAX_BATCH_SIZE, help="Patches in a step.", show_default="2")
    ] = None,
    epochs: Annotated[
        int | None, Option(min=1, max=MAX_EPOCHS, help="Passes over the stack.", show_default="50")
    ] = None,
    n2v2: Annotated[bool, Option("--n2v2", help="Use N2V2, which leaves fewer checkerboard patterns.")] = False,
    channel: Annotated[
        list[int] | None,
        Option(
            min=1, help="A channel to denoise, counted from 1. Repeat it for more.", show_default="all but blank ones"
        ),
    ] = None,
    resume: Resume = False,
) -> None:
    """Denoise a 3-D stack with CAREamics' Noise2Void."""
    named_patch_size = _parse_patch_size(patch_size) if patch_size else None
    with lasting_imports():
        # If CAREamics is missing or too old, this import says what to install.
        from mps_ports.careamics import CAREamistMPS  # noqa: F401

        from .._shared.checkpoints import Checkpoints
        from .._shared.run import Run
        from . import applying, brightness, data, tutorial

    if model is not None:
        if stack is None:
            raise ValueError("--model needs --stack: the file or the folder to denoise.")
        for_training = {"--quick": quick, "--patch-size": patch_size, "--batch-size": batch_size, "--epochs": epochs}
        for_training |= {"--n2v2": n2v2, "--resume": resume}
        if given := [option for option, value in for_training.items() if value]:
            raise ValueError(f"{given[0]} is for training, and a run with --model does not train.")
        inputs, outputs = [stack, model], applying.OUTPUTS
        with Run(
            "flywing-model", quick=False, device=device, out=out, seed=seed, inputs=inputs, outputs=outputs
        ) as run:
            applying.main(run, model, stack, axes, channel or [])
        return
    if stack is not None and stack.is_dir():
        raise ValueError(f"{stack} is a folder. Train on one of its stacks, and then give the folder with --model.")

    defaults = tutorial.QUICK if quick else tutorial.Settings()
    settings = with_given(
        defaults, batch_size=batch_size, epochs=epochs, n2v2=n2v2, freeze_batch_norm=quick or stack is not None
    )
    with Run(
        "flywing", quick=quick, device=device, out=out, seed=seed, inputs=[stack], outputs=tutorial.OUTPUTS
    ) as run:
        checkpoints = Checkpoints(run, tutorial.OUTPUTS[0], tutorial.OUTPUTS[1:], resume=resume)
        with run.step("Read the stack"):
            noisy, truth = data.load(stack, axes, quick=quick)
            channels = data.choose_channels(noisy, channel or [])
            brightness.replace_hot_pixels(noisy.voxels, channels)
        chosen_patch_size = named_patch_size or tutorial.fitting_patch_size(noisy, settings.patch_size)
        tutorial.main(run, noisy, channels, truth, settings._replace(patch_size=chosen_patch_size), checkpoints)
