"""A loss of your own: the generalised cross-entropy (Zhang and Sabuncu 2018), which wrong labels mislead less.

sennit train CONFIG plugins=examples/loss_plugin.py "task.loss={type: generalised, q: 0.7}"
"""

import sennit


@sennit.register("generalised")
class Generalised(sennit.Loss):
    class Settings(sennit.Loss.Settings):
        q: float = 0.7

    def compute(self, logits, targets):
        powers = (self.settings.q * logits.log_softmax(1)).exp()
        return (targets * (1 - powers)).sum(1) / self.settings.q
