"""The element types that a layout may name."""

_IN_NUMPY = (
    *("float16", "float32", "float64"),
    *("int8", "int16", "int32", "int64"),
    *("uint8", "uint16", "uint32", "uint64"),
)
_ONE_BYTE_FLOATS = (
    *("fp8", "fp8_e4m3", "fp8_e5m2", "float8", "float8_e4m3", "float8_e5m2"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"),
)

# Each name, and the NumPy type in which its views appear.
VIEW_DTYPES: dict[str, str] = {
    **{name: name for name in _IN_NUMPY},
    "bfloat16": "uint16",
    **dict.fromkeys(_ONE_BYTE_FLOATS, "uint8"),
}
