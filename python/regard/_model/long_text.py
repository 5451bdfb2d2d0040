"""Tokenizing a text of any length in little memory. A tokenizer takes 100 bytes for each byte."""

from collections.abc import Iterator

from tokenizers import Encoding, Tokenizer, models

_MARGIN = 128
"""Tokens. Those that are further than this from a cut in the text do not depend on it."""
_PIECE = 1 << 16
_MOST_FOR_A_TOKEN = 1024
"""Characters, on average. Only blanks and unknown words get so few tokens."""


def frame(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The special tokens that it puts before a text, and after."""
    encoding = tokenizer.encode("a")
    inner = [at for at, added in enumerate(encoding.special_tokens_mask) if not added]
    ids: list[int] = encoding.ids
    return (ids[: inner[0]], ids[inner[-1] + 1 :]) if inner else ([], [])


def _word_of(encoding: Encoding, token: int) -> tuple[int, int]:
    """The first token of the word that has this one, and the first after it."""
    return encoding.word_to_tokens(encoding.token_to_word(token) or 0) or (0, len(encoding))


def _settled(tokenizer: Tokenizer, encoding: Encoding) -> int:
    """How many of its first tokens would be the same if the text went on."""
    count = len(encoding) - _MARGIN
    if count > 0 and isinstance(tokenizer.model, models.Unigram):  # It weighs a word as a whole.
        count = _word_of(encoding, count)[0]
    return count


def _settled_end(encoding: Encoding) -> int:
    """The same for its last tokens, if the text began earlier. Any word depends on its start."""
    if len(encoding) <= _MARGIN:
        return 0
    return len(encoding) - _word_of(encoding, _MARGIN)[1]


def enough_of(tokenizer: Tokenizer, text: str, tokens: int, from_end: bool = False) -> str:
    """A start of the text that begins with the same `tokens` tokens, or else such an end."""
    wanted = tokens + _MARGIN
    size = 8 * wanted
    while size < len(text):
        part = text[-size:] if from_end else text[:size]
        if size >= _MOST_FOR_A_TOKEN * wanted:
            return part
        encoding = tokenizer.encode(part, add_special_tokens=False)
        if (_settled_end(encoding) if from_end else _settled(tokenizer, encoding)) >= tokens:
            return part
        size *= 2
    return text


def _placed(
    tokenizer: Tokenizer, text: str, begin: int, end: int
) -> tuple[list[tuple[int, int]], int]:
    """Each token of this part with where in the text it ends, and how many are settled."""
    encoding = tokenizer.encode(text[begin:end], add_special_tokens=False)
    ends = (begin + stop for _, stop in encoding.offsets)
    return list(zip(encoding.ids, ends, strict=True)), _settled(tokenizer, encoding)


def in_pieces(tokenizer: Tokenizer, text: str) -> Iterator[list[int]]:
    """The ids of the whole text, without special tokens around it.

    Pieces overlap, and one takes over from another only where both have the same tokens.
    """
    begin, end, given = 0, _PIECE, 0
    piece, seam = _placed(tokenizer, text, begin, end)
    while end < len(text):
        for back in range(_MARGIN // 2, _MARGIN // 2 + 4) if seam > given + _MARGIN else ():
            # In a run of one letter, or of digits, not every start falls into step.
            start = piece[seam - back][1]
            following, settled = _placed(tokenizer, text, start, end + _PIECE)
            shared = piece[seam : seam + 8]
            at = next((at for at in range(4 * _MARGIN) if following[at : at + 8] == shared), None)
            if at is not None:
                yield [token for token, _ in piece[given:seam]]
                begin, end, given, piece, seam = start, end + _PIECE, at, following, settled
                break
        else:
            end += end - begin
            piece, seam = _placed(tokenizer, text, begin, end)
    yield [token for token, _ in piece[given:]]
