"""Command-line values that the table and the wide run share."""

import argparse
from typing import TypeVar

T = TypeVar("T")


def names(text: str) -> list[str]:
    return text.split(",")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("expected 1 or more")
    return int(text)


def chosen(
    parser: argparse.ArgumentParser, wanted: list[str] | None, known: dict[str, T]
) -> list[T]:
    """The wanted ones in their known order, or all of them."""
    if unknown := [name for name in wanted or () if name not in known]:
        parser.error(f"unknown name {unknown[0]!r}: choose from {', '.join(known)}")
    return [value for name, value in known.items() if not wanted or name in wanted]
