"""Whole transformers: the C++ models, with a tokenizer around them."""
