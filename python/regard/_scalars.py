"""Checks of the Python types of scalar arguments. The library checks their values."""

import numbers
import os
from typing import NoReturn

import numpy as np


def refuse_type(function: str, name: str, value: object, expected: str) -> NoReturn:
    found = "None" if value is None else f"of type {type(value).__name__}"
    raise TypeError(f"{function}: {name} is {found}, expected {expected}")


def flag(function: str, name: str, value: object) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        refuse_type(function, name, value, "True or False")
    return bool(value)


def number(function: str, name: str, value: object) -> float:
    if type(value) is float:
        return value
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        refuse_type(function, name, value, "a number")
    return float(value)


def integer(
    function: str, name: str, value: object, low: int = -(2**63), high: int = 2**63 - 1
) -> int:
    if isinstance(value, np.integer):
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int):
        refuse_type(function, name, value, "an integer")
    if not low <= value <= high:
        raise ValueError(f"{function}: {name} is {value}, expected {low} to {high}")
    return value


def text(function: str, name: str, value: object) -> str:
    if not isinstance(value, str):
        refuse_type(function, name, value, "a string")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{function}: {name} has a lone surrogate, expected text") from None
    return value


def file_path(function: str, path: object) -> bytes:
    if not isinstance(path, (str, bytes, os.PathLike)):
        refuse_type(function, "path", path, "a path")
    encoded = os.fsencode(path)
    if b"\0" in encoded:
        raise ValueError(f"{function}: path is {path!r}, expected one without a null byte")
    return encoded


def window_sides(function: str, window: object) -> tuple[int | None, int | None]:
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        refuse_type(function, "window", window, "a pair (left, right), with None for an open side")
    left, right = window
    return (
        None if left is None else integer(function, "the left side of window", left),
        None if right is None else integer(function, "the right side of window", right),
    )
