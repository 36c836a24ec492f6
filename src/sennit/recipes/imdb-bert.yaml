# Goes on with BERT's pretraining on film reviews: masked words and next-sentence prediction.
# Data: the Large Movie Review Dataset (Maas et al. 2011), ai.stanford.edu/~amaas/data/sentiment.
#   sennit train imdb-bert data.root=aclImdb
task: mlm
data:
  train: train
  val: 1%
  fields:
    text: {type: sentence_pairs, max_length: 128}
model: {type: hf, name: google-bert/bert-base-uncased}
optimizer: {lr: 3e-5}
schedule: linear
trainer: {epochs: 1, batch_size: 32, eval_every: 250}
