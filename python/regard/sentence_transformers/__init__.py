"""The two classes of sentence-transformers that search needs, on Regard's own models and without
torch. docs/sentence-transformers.md says what differs."""

from regard.sentence_transformers._cross_encoder import CrossEncoder
from regard.sentence_transformers._embedder import SentenceTransformer

__all__ = ["CrossEncoder", "SentenceTransformer"]
