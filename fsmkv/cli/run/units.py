"""Sizes and counts, in words."""


def size(nbytes: float) -> str:
    for unit in "bytes", "KiB", "MiB", "GiB", "TiB":
        if nbytes < 1024 or unit == "TiB":
            break
        nbytes /= 1024
    return f"{nbytes:,.1f}".removesuffix(".0") + f" {unit}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
