"""From a user's model and text to a Subject and its tokens."""

from typing import Any

from regard._model.model import Model
from regard._report.native import NativeSubject
from regard._report.passage import Passage
from regard._report.subjects import Subject
from regard._scalars import refuse_type
from regard._scalars import text as checked_text


def subject_of(function: str, model: Any, tokenizer: Any, needs_tokenizer: bool = True) -> Subject:
    if isinstance(model, Model):
        if tokenizer is not None or not needs_tokenizer:
            raise TypeError(f"{function}: a regard.Model takes a string, and has its own tokenizer")
        return NativeSubject(model)
    if not hasattr(model, "base_model"):
        refuse_type(function, "model", model, "a regard.Model or a Transformers model")
    if needs_tokenizer and tokenizer is None:
        refuse_type(function, "tokenizer", None, "the Transformers model's own")
    from regard.transformers._subject import TransformersSubject

    # torch.compile keeps the model in `_orig_mod`.
    subject = TransformersSubject(getattr(model, "_orig_mod", model), tokenizer)
    if needs_tokenizer and subject.tokenizer is None:
        refuse_type(function, "text", "", f"inputs that have the model's {model.main_input_name}")
    return subject


def tokens_of(function: str, subject: Subject, name: str, text: Any) -> list[int]:
    passage = Passage(subject.tokenizer, checked_text(function, name, text), None, subject.window)
    if not (passage.is_whole and 0 < len(passage.ids) <= subject.window):
        raise ValueError(
            f"{function}: {name} has {len(passage.ids):,} tokens"
            f"{'' if passage.is_whole else ' or more'}, expected 1 to {subject.window:,}"
        )
    return list(passage.ids)
