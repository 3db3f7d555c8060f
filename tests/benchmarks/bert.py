"""Sentence encoders that are built from a config, and so need no download."""

import re
import zlib

import torch
from torch import nn

BASE = {}  # These are the defaults of `BertConfig`.
MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
TINY = {"hidden_size": 24, "num_hidden_layers": 1, "intermediate_size": 24, "vocab_size": 200}
LONGEST = 256


class MeanPooled(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, features):
        mask = features["attention_mask"]
        tokens = self.model(input_ids=features["input_ids"], attention_mask=mask).last_hidden_state
        return {"sentence_embedding": (tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)}


class RandomBert(nn.Sequential):
    """A BERT with random weights, which is called like a `SentenceTransformer`."""

    def __init__(self, sizes):
        from transformers import BertConfig, BertModel  # Slow to import.

        super().__init__(MeanPooled(BertModel(BertConfig(**sizes), add_pooling_layer=False)))

    def preprocess(self, texts):
        """Hashes each word and each punctuation mark to a token. Zero is the padding."""
        vocabulary = self[0].model.config.vocab_size
        rows = [
            torch.tensor([1 + zlib.crc32(word.encode()) % (vocabulary - 1) for word in words])
            for words in (re.findall(r"\w+|\S", f"< {text} >")[:LONGEST] for text in texts)
        ]
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return {"input_ids": ids, "attention_mask": (ids > 0).long()}
