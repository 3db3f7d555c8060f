"""Other libraries' losses, and the dense ones that stand in where a library is missing."""

import importlib

import torch
from torch.nn.functional import cross_entropy, logsigmoid, normalize


def optional(module):
    """The module, or None if it or a package that it needs is not installed."""
    try:
        return importlib.import_module(module)
    except ImportError:
        return None


def dense_clip(a, b, scale):
    logits = scale * normalize(a) @ normalize(b).T
    labels = torch.arange(len(a), device=a.device)
    return (cross_entropy(logits, labels) + cross_entropy(logits.T, labels)) / 2


def dense_siglip(a, b, scale, bias):
    logits = scale * normalize(a) @ normalize(b).T + bias
    signs = 2 * torch.eye(len(a), device=a.device, dtype=logits.dtype) - 1
    return -logsigmoid(signs * logits).sum() / len(a)


def dense_nt_xent(a, b, temperature=0.1):
    z = normalize(torch.cat([a, b]))
    logits = (z @ z.T / temperature).fill_diagonal_(-torch.inf)
    return cross_entropy(logits, torch.arange(len(z), device=z.device).roll(len(a)))


DENSE = {"CLIP": dense_clip, "SigLIP": dense_siglip, "NT-Xent": dense_nt_xent}
LIBRARIES = {"CLIP": "open_clip", "SigLIP": "open_clip", "NT-Xent": "lightly"}


def loss(name):
    """The peer's loss of this name, or the dense one. Both take embeddings of any length."""
    module = optional(f"{LIBRARIES[name]}.loss")
    if module is None:
        return DENSE[name]
    if name == "NT-Xent":
        return module.NTXentLoss(0.1)
    peer = module.ClipLoss() if name == "CLIP" else module.SigLipLoss()
    return lambda a, b, *extra: peer(normalize(a), normalize(b), *extra)


def dense_maxsim(queries, documents, query_mask, mask):
    dots = torch.einsum("qie,dje->qdij", queries, documents)
    return (dots.masked_fill(~mask[:, None], -torch.inf).amax(3) * query_mask[:, None]).sum(2)


def maxsim():
    """The name and the function of the peer's late-interaction scores."""
    module = optional("sentence_transformers.multi_vector_encoder.scoring")
    if module is None:
        return "Our rewrite in plain PyTorch", dense_maxsim

    def scores(queries, documents, query_mask, mask):
        return module.colbert_scores(queries, documents[:, None], query_mask, mask[:, None])

    return "sentence-transformers", scores


def replacements():
    """A sentence for each peer that is missing."""
    return [
        f"{library} is not installed, so a dense loss in plain PyTorch stands in for it."
        for library in dict.fromkeys(LIBRARIES.values())
        if optional(f"{library}.loss") is None
    ]
