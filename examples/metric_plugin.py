"""A metric of your own: the Brier score, which is the squared error of the probabilities.

sennit train CONFIG plugins=examples/metric_plugin.py task.metrics=brier trainer.monitor=brier
"""

import numpy as np

import sennit


@sennit.register("brier")
class Brier(sennit.Metric):
    higher_is_better = False
    bounds = (0, 2)
    interval = "bootstrap"
    needs = ("output", "target")

    def compute(self, rows):
        return np.mean([np.square(row.output - (np.arange(len(row.output)) == row.target)).sum() for row in rows])
