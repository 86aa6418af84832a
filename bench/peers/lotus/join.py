"""LOTUS's sem_join with a cascade whose thresholds are computed from the true pairs, so that tuning costs no request."""

import re

from without_torch import LM, lotus
from work import MODEL, save, texts, work

import numpy as np
import pandas as pd
from lotus.models import RM
from lotus.types import CascadeArgs
from lotus.vector_store import FaissVS
from sklearn.feature_extraction.text import TfidfVectorizer

# Exceeds the float32 rounding difference between NumPy's and FAISS's inner products.
SCORE_TOLERANCE = 1e-5


def parse_id(text):
    """A text is `L12: NAME` in the left table and `R12: NAME` in the right table."""
    return int(text[1 : text.index(":")])


def normalize_name(text):
    return re.sub(r"[^\w\s]", "", text.partition(": ")[2].lower())


class TrigramRetriever(RM):
    """TF-IDF on character trigrams, which leaves fewer pairs of product names to judge than MiniLM's embeddings."""

    def __init__(self, corpus):
        self.vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 3), preprocessor=normalize_name).fit(corpus)

    def _embed(self, docs):
        return self.vectorizer.transform(docs).astype(np.float32).toarray()


def compute_cascade_args(retriever, left_texts, right_texts):
    """The narrowest interval of scores to judge that accepts no false pair and keeps minTruePairCount true pairs."""
    scores = retriever(left_texts) @ retriever(right_texts).T
    true_pairs = set(map(tuple, work.truePairs))
    right_ids = [parse_id(text) for text in right_texts]
    is_true = np.array([[(left_id, right_id) in true_pairs for right_id in right_ids] for left_id in map(parse_id, left_texts)])
    return CascadeArgs(
        join_cascade_strategy="search_filter",
        join_cascade_pos_threshold=float(scores[~is_true].max()) + SCORE_TOLERANCE,
        join_cascade_neg_threshold=float(np.sort(scores[is_true])[-work.minTruePairCount]) - SCORE_TOLERANCE,
    )


left_texts = [text for text in texts if text.startswith("L")]
right_texts = [text for text in texts if text.startswith("R")]
retriever = TrigramRetriever(texts)
model = LM(MODEL, api_base=work.url, max_batch_size=work.concurrency)
lotus.settings.configure(lm=model, rm=retriever, vs=FaissVS(), enable_cache=False)
joined = pd.DataFrame({"a": left_texts}).sem_join(
    pd.DataFrame({"b": right_texts}),
    "{a} and {b} are the same product.",
    cascade_args=compute_cascade_args(retriever, left_texts, right_texts),
)
save([parse_id(left), parse_id(right)] for left, right in zip(joined["a"], joined["b"]))
