"""An encoder of your own: sennit train CONFIG plugins=examples/encoder_plugin.py model.encoders.text.type=bag"""

from torch import nn

import sennit


@sennit.register("bag")
class BagOfWords(sennit.Encoder):
    def build(self, field, pretrained):
        self.width = self.settings.width
        self.table = nn.Embedding(self.input.vocab_size, self.width)

    def encode(self, batch):
        ids, mask = self.input.keys[:2]
        return sennit.Tokens(self.table(batch[ids]), batch.host(mask).bool())
