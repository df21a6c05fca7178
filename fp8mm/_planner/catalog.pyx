"""The compiled kernels, as the build's manifest describes them."""

from fp8mm._base.tensor cimport E4M3, E5M2

import json
import os

FORMAT_CODES = {"e4m3": E4M3, "e5m2": E5M2}
SCALES_CODES = {"rowwise": ROWWISE, "blockwise": BLOCKWISE, "columnwise": COLUMNWISE}

# These two own the strings that the C structs point into.
cdef bytes folder = os.fsencode(os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "_cubins"))
cdef list names = []


cdef dict read_manifest():
    with open(os.path.join(folder, b"manifest.json")) as file:
        return json.load(file)


cdef Variant parse_variant(dict entry) except *:
    strings = {key: entry[key].encode() for key in ("name", "mainloop")}
    names.append(strings)
    return entry | strings | {
        "schedule": {"cooperative": COOPERATIVE, "pingpong": PINGPONG, "skinny": SKINNY}[entry["schedule"]],
        "scales": SCALES_CODES[entry["scales"]],
        "promotes": entry["summation"] != "fast",
        "overlaps": entry["summation"] == "overlapped",
        "has_fast_twin": entry["summation"] == "promoted" and entry["name"].replace("promoted", "fast") in built,
        "a_format": FORMAT_CODES[entry["a_format"]],
        "b_format": FORMAT_CODES[entry["b_format"]],
    }


cdef dict manifest = read_manifest()
if len(manifest["variants"]) > MAX_VARIANTS:
    raise ImportError(f"fp8mm was built with {len(manifest['variants'])} kernel variants; the limit is {MAX_VARIANTS}")

cdef set built = {entry["name"] for entry in manifest["variants"]}
cubin_folder = folder
for variant_count, entry in enumerate(manifest["variants"], 1):
    variants[variant_count - 1] = parse_variant(entry)


def compiler() -> str:
    """Names the compiler that built the kernels."""
    return manifest["compiler"]


def variant_entries() -> list:
    """Returns each GEMM variant's entry in the manifest, in the catalog's order."""
    return [dict(entry) for entry in manifest["variants"]]
