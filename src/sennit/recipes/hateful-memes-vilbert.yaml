# Hateful Memes with ViLBERT on region features, at MMF's settings.
# Data: as for hateful-memes-visual-bert, from hatefulmemeschallenge.com.
#   sennit extract DIR/img -o DIR/regions.h5
#   sennit train hateful-memes-vilbert data.root=DIR
include: hateful-memes-visual-bert
model: vilbert
optimizer: {lr: 1e-5}
trainer: {batch_size: 32}
