"""For calls inside torch.compile. Importing this imports the compiler."""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def needs_one_graph() -> bool:
    return torch.compiler.is_exporting() or bool(InstructionTranslator.current_tx().one_graph)


@torch.compiler.disable(reason="Regard traces the function itself")  # type: ignore[no-untyped-call, untyped-decorator]
def outside_the_graph(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)
