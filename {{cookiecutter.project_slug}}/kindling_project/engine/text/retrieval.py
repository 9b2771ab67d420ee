"""Ranks all passages of a split for each of its queries."""

import numpy as np
import torch
from torch import Tensor

#: Scores count this many of the best passages.
TOP = 10
#: The number of similarities that are held at once.
BLOCK = 1 << 22


def rank_passages(
    embeddings: Tensor, keys: Tensor, topics: Tensor, scale: float
) -> dict[str, Tensor]:
    """Returns each row's `ndcg`, `recall`, `mrr` and contrastive loss, as `losses`.

    `embeddings` is [rows, texts, size], with the query first and the passage second. `keys` has a
    hash of each text, or 0 for none. A passage is relevant to all queries of its row's topic. With
    one text in each row, the other rows' texts are the passages.
    """
    first_passage = min(1, keys.shape[1] - 1)
    offered = keys[:, first_passage:].flatten().numpy()
    known, firsts = np.unique(offered, return_index=True)
    firsts, known = firsts[known != 0], known[known != 0]
    passages = embeddings[:, first_passage:].flatten(0, 1)[torch.from_numpy(firsts)]
    own = torch.from_numpy(known.searchsorted(keys[:, first_passage].numpy()))
    topic_numbers = topics.unique(return_inverse=True)[1]
    discounts = 1 / torch.arange(2, min(TOP, len(passages)) + 2).log2()

    blocks = []
    for rows in topic_numbers.argsort(stable=True).split(max(1, BLOCK // len(passages))):
        # Each block's topics are consecutive numbers.
        low, high = topic_numbers[rows[[0, -1]]].tolist()
        in_block = (low <= topic_numbers) & (topic_numbers <= high)
        by_topic = torch.zeros(high - low + 1, len(passages), dtype=torch.bool)
        by_topic[topic_numbers[in_block] - low, own[in_block]] = True
        relevant = by_topic[topic_numbers[rows] - low]
        logits = scale * embeddings[rows, 0] @ passages.T
        if not first_passage:  # A text must not find itself.
            logits[torch.arange(len(rows)), own[rows]] = -1e4
            relevant[torch.arange(len(rows)), own[rows]] = False
        counts = relevant.sum(1)
        hits = relevant.gather(1, logits.topk(len(discounts)).indices).float()
        ideal = discounts.cumsum(0)[counts.clamp(1, len(discounts)) - 1]
        losses = logits.logsumexp(1) - logits.masked_fill(~relevant, -1e4).logsumexp(1)
        scores = {
            "ndcg": hits @ discounts / ideal,
            "recall": hits.sum(1) / counts.clamp(min=1),
            "mrr": (hits / torch.arange(1, len(discounts) + 1)).amax(1),
            "losses": losses.where(counts > 0, 0),
        }
        blocks.append(scores | {"has_relevant": counts > 0, "rows": rows})
    order = torch.cat([block.pop("rows") for block in blocks]).argsort()
    return {name: torch.cat([block[name] for block in blocks])[order] for name in blocks[0]}
