"""What each head of a model does with a text. docs/inspection.md describes it."""

from regard._report.heads import HeadSummary
from regard._report.inspecting import inspect
from regard._report.report import HeadReport

__all__ = ["HeadReport", "HeadSummary", "inspect"]
