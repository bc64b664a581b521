"""The functions that native code calls, and their names in SLEEF and in the C library."""

# With SLEEF's bound on the error, in tenths of a unit in the last place.
VECTOR_FUNCTIONS = {
    **dict.fromkeys(("tan", "asin", "acos", "atan", "atan2", "atanh"), 10),
    **dict.fromkeys(("erf", "pow", "log2", "log10"), 10),
    "erfc": 15,
    "sin": 35,
    "cos": 35,
}
# SLEEF's forms of these overflow before the functions do.
SCALAR_FUNCTIONS = ("sinh", "cosh", "asinh", "acosh")
# LLVM calls these by itself, where a processor has no instruction or a frame is large.
_ROUNDINGS = ("floor", "ceil", "trunc", "rint", "fmod")
_SUPPORT = ("memset", "memcpy", "bzero", "__chkstk")

_ITEMSIZES = {"float": 4, "double": 8}


def scalar_symbol(name: str, element: str) -> str:
    return name + "f" * (element == "float")


def vector_symbol(name: str, element: str, vector_bytes: int) -> str:
    lanes = vector_bytes // _ITEMSIZES[element]
    return f"Sleef_{name}{element[0]}{lanes}_u{VECTOR_FUNCTIONS[name]}"


def scalar_symbols() -> list[str]:
    names = (*VECTOR_FUNCTIONS, *SCALAR_FUNCTIONS, *_ROUNDINGS)
    return [*(scalar_symbol(name, element) for name in names for element in _ITEMSIZES), *_SUPPORT]


def vector_symbols(vector_bytes: int) -> list[str]:
    return [
        vector_symbol(name, element, vector_bytes)
        for name in VECTOR_FUNCTIONS
        for element in _ITEMSIZES
    ]
