"""Learning-rate schedules. Call a scheduler's `step` after the optimiser's."""

from budwood import exports
from budwood.optim.lr_scheduler.base import LRScheduler as LRScheduler, SequentialLR as SequentialLR
from budwood.optim.lr_scheduler.formulas import (
    ConstantLR as ConstantLR,
    CosineAnnealingLR as CosineAnnealingLR,
    ExponentialLR as ExponentialLR,
    LambdaLR as LambdaLR,
    LinearLR as LinearLR,
    MultiStepLR as MultiStepLR,
    StepLR as StepLR,
)
from budwood.optim.lr_scheduler.one_cycle import OneCycleLR as OneCycleLR
from budwood.optim.lr_scheduler.plateau import ReduceLROnPlateau as ReduceLROnPlateau

_LRScheduler = LRScheduler  # its name before PyTorch 2, which many subclasses still use

exports.publish(globals())
