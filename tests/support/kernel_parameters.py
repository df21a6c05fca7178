"""Reads what a recorded launch was given, by the kernels' own header, so that no test repeats its layout."""

import ctypes
import functools
import re
from pathlib import Path
from types import SimpleNamespace

from support.stand_in import decode_tensor_map

KERNELS = Path(__file__).resolve().parents[2] / "kernels"
# The first pattern that matches the start of a kernel's name gives its struct.
STRUCT_OF_KERNEL = {
    "copy_groups|find_group_maxima|quantize_groups": "GroupLayoutParams",
    "quantize_columns|quantize_both_ways|quantize_squares": "TileQuantizeParams",
    "quantize|normalize": "QuantizeParams",
    "dequantize|mark_lost_rows|repack": "WalkParams",
    "sum_slices": "SliceSumParams",
    "cut_groups": "GroupCutParams",
    "select": "SelectParams",
    "moe": "MoeParams",
    "": "GemmParams",
}
SCALARS = {
    "int": ctypes.c_int,
    "unsigned": ctypes.c_uint,
    "float": ctypes.c_float,
    "long long": ctypes.c_longlong,
    "unsigned long long": ctypes.c_ulonglong,
}


class Header:
    """The structs and enumerations of params.h, as ctypes."""

    def __init__(self):
        text = re.sub(
            "//.*",
            "",
            "".join((KERNELS / name).read_text() for name in ("enums.h", "params.h", "moe_params.h", "group_params.h")),
        )
        self.constants = {name: int(value) for name, value in re.findall(r"(\w+) = (\d+),", text)}
        self.types = dict(SCALARS)
        for body, name in re.findall(r"typedef enum \{(.*?)\} (\w+);", text, re.S):
            members = re.findall(r"\w+", body)
            self.constants |= {member: value for value, member in enumerate(members)}
            self.types[name] = type(name, (ctypes.c_int,), {"members": members})
        for body, name in re.findall(r"^typedef struct \{(.*?)^\}[^;]* (\w+);", text, re.S | re.M):
            fields = [field for declaration in re.findall(r"(\w[^;]*);", body) for field in self.fields(declaration)]
            self.types[name] = type(name, (ctypes.Structure,), {"_fields_": fields})

    def fields(self, declaration):
        kind, names = re.fullmatch(r"(.+?) ((?:[*\w\[\]]+,\s+)*[*\w\[\]]+)", declaration).groups()
        for star, name, length in re.findall(r"(\*?)(\w+)(?:\[(\w+)\])?", names):
            element = ctypes.c_size_t if star or kind.endswith("*") else self.types[kind]
            yield name, element * int(self.constants.get(length, length)) if length else element


def plain(value):
    if type(value).__name__ == "TensorMap":
        return decode_tensor_map(bytes(value))
    if isinstance(value, ctypes.Structure):
        return SimpleNamespace(**{name: plain(getattr(value, name)) for name, _ in value._fields_})
    if isinstance(value, ctypes.Array):
        return [plain(item) for item in value]
    return dict(enumerate(value.members)).get(value.value) if hasattr(value, "members") else value


header = functools.cache(Header)


def parameters_of(launch):
    """The kernel's parameters by name, with tensor maps decoded, enumerations spelled, and None for absent operands."""
    kernel = launch.kernel.decode()
    kind = header().types[next(struct for pattern, struct in STRUCT_OF_KERNEL.items() if re.match(pattern, kernel))]
    # The compiler pads a struct that holds tensor maps to their alignment, which ctypes does not know.
    assert 0 <= launch.parameter_bytes - ctypes.sizeof(kind) < 64, "params.h is not what the kernel was built from"
    parameters = plain(kind.from_buffer_copy(launch.parameters))
    if hasattr(parameters, "operands"):
        names = [role.lower() for role in header().types["Role"].members]
        given = {
            names[role]: each if parameters.given >> role & 1 else None for role, each in enumerate(parameters.operands)
        }
        parameters.operands = SimpleNamespace(**given)
    return parameters
