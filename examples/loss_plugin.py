"""A loss of your own: the focal loss, which gives less weight to the rows that are already right.

sennit train CONFIG plugins=examples/loss_plugin.py "task.loss={type: focal, gamma: 2}"
"""

import sennit


@sennit.register("focal")
class Focal(sennit.Loss):
    class Settings(sennit.Loss.Settings):
        gamma: float = 2.0

    def compute(self, logits, targets):
        log_probabilities = logits.log_softmax(1)
        weights = (1 - log_probabilities.exp()).clamp(min=1e-6) ** self.settings.gamma
        return -(targets * weights * log_probabilities).sum(1)
