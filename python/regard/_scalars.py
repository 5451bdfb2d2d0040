"""Checks of the Python types of scalar arguments. The library checks their values."""

import numbers
import operator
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
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        refuse_type(function, name, value, "a number")
    return float(value)


def integer(function: str, name: str, value: object, bits: int = 64) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)):
        refuse_type(function, name, value, "an integer")
    if not -(1 << (bits - 1)) <= value < 1 << (bits - 1):
        raise ValueError(f"{function}: {name} is {value}, expected a {bits}-bit integer")
    return operator.index(value)
