"""Runs what `embed.py` saved, with neither MLIR nor transformers.

pip install ./packaging/runtime tokenizers
python serve.py "The first sentence." "Others, to compare with it."
"""

import sys

import torch
from tokenizers import Tokenizer

import mlirpipe

embed, tokenizer = mlirpipe.load("minilm.mlp"), Tokenizer.from_file("minilm-tokenizer.json")
sentences = sys.argv[1:] or ["A cat sleeps.", "The kitten is taking a nap.", "Shares fell."]
batch = tokenizer.encode_batch(sentences)
ids = torch.tensor([each.ids for each in batch])
mask = torch.tensor([each.attention_mask for each in batch])
vectors = embed(ids, mask)
for sentence, similarity in zip(sentences, vectors @ vectors[0], strict=True):
    print(f"{similarity:5.2f}  {sentence}")
