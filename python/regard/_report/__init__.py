"""What each head of a model does with a text. docs/inspection.md describes it."""
