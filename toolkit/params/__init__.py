"""Parameter counts, trees and gradient health, however the model is wrapped, sharded or quantised.

>>> import torch
>>> print_trainable_params(torch.nn.Linear(3, 2))
trainable params: 8 || all params: 8 || trainable%: 100.0000
"""

from toolkit.params._diff.compare import compare_parameters
from toolkit.params._diff.result import DiffRow, ParameterDiff
from toolkit.params._gradients import GradientReport, GradientRow, gradient_report
from toolkit.params._health.monitor import GradientMonitor
from toolkit.params._health.nonfinite import find_nonfinite
from toolkit.params._initializer import initializer_builder
from toolkit.params._patterns import pretty_print_trainable_parameters
from toolkit.params._structure.count import ParameterCount, count_parameters, print_trainable_params
from toolkit.params._structure.summary import summary
from toolkit.params._structure.tree import LayerNode, display_parameters
from toolkit.params._trainable.freezing import freeze, unfreeze
from toolkit.params._trainable.groups import parameter_groups
from toolkit.params._trainable.optimizers import OptimizerGroup, OptimizerReport, optimizer_report

__all__ = [
    "DiffRow",
    "GradientMonitor",
    "GradientReport",
    "GradientRow",
    "LayerNode",
    "OptimizerGroup",
    "OptimizerReport",
    "ParameterCount",
    "ParameterDiff",
    "compare_parameters",
    "count_parameters",
    "display_parameters",
    "find_nonfinite",
    "freeze",
    "gradient_report",
    "initializer_builder",
    "optimizer_report",
    "parameter_groups",
    "pretty_print_trainable_parameters",
    "print_trainable_params",
    "summary",
    "unfreeze",
]
