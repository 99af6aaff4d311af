"""Non-maximum suppression, label assignment, losses and postprocessing, for dense object detectors."""

from .detection_loss import detection_loss
from .detections import detections
from .nms import nms
from .simota import BOX_AND_CENTRE, CENTRE, AssignmentRule, example_batch

# Only nms is public. The rest is exported for the YOLOX adapter.
__all__ = ["BOX_AND_CENTRE", "CENTRE", "AssignmentRule", "detection_loss", "detections", "example_batch", "nms"]
