"""Train Noise2Void on a TIFF file, or load a trained model, and denoise a folder of them with CAREamics."""

import numpy as np
import tifffile
from careamics.config import create_advanced_n2v_config

from . import note, settings


def main() -> None:
    job = settings()
    if job.way == "port":
        from mps_ports.careamics import CAREamistMPS as CAREamist
    else:
        from careamics import CAREamist  # type: ignore[no-redef]

    axes, files = "ZYX"[-len(job.shape) :], sorted((job.inputs / "stacks").iterdir())
    if job.epochs:
        config = create_advanced_n2v_config(
            experiment_name="job",
            data_type="array",
            axes=axes,
            patch_size=job.patch,
            batch_size=job.batch,
            num_epochs=job.epochs,
            augmentations=[],
            n_val_patches=2,
            num_workers=0,
            seed=1,
            trainer_params={"enable_model_summary": False},
        )
        careamist = CAREamist(config, work_dir=".", enable_progress_bar=False)
        careamist.train(train_data=tifffile.imread(files[0]))
    else:
        careamist = CAREamist(checkpoint_path=job.inputs / "out/model.ckpt", work_dir=".", enable_progress_bar=False)
    # The tutorials' tiles. With the changed import, the manual says to leave them out.
    tiles = {"tile_size": (32, 128, 128), "tile_overlap": (8, 48, 48)} if axes == "ZYX" else {"tile_size": (256, 256)}
    if job.way == "port" or min(job.shape[-2:]) < 256:
        tiles = {}
    careamist.predict_to_disk(files, data_type="tiff", axes=axes, num_workers=0, prediction_dir="denoised", **tiles)
    note("mean of the first result", np.mean(tifffile.imread("denoised/0.tiff")))


if __name__ == "__main__":
    main()
