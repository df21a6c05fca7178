"""The source text that differs from one GEMM variant to the next."""

from .variants import Variant

SCHEDULES = {"cooperative": "kCooperative", "pingpong": "kPingPong", "skinny": "kSkinny"}


def mma_header(variant: Variant) -> str:
    """The WGMMA wrapper. PTX spells out every accumulator register, so a template cannot write it."""
    count = variant.mma_columns // 2
    rows, columns = variant.a_format, variant.b_format
    if variant.schedule == "skinny":
        rows, columns = columns, rows
    registers = ", ".join(f"%{index}" for index in range(count))
    bindings = ", ".join(f'"+f"(sums[{index}])' for index in range(count))
    return f"""
namespace ptx {{
DEVICE void warpgroup_mma(float (&sums)[{count}], u64 rows, u64 columns, bool add) {{
  asm volatile(
      "{{.reg .pred p; setp.ne.b32 p, %{count + 2}, 0;"
      "wgmma.mma_async.sync.aligned.m64n{variant.mma_columns}k32.f32.{rows}.{columns}"
      " {{{registers}}}, %{count}, %{count + 1}, p, 1, 1;}}"
      : {bindings}
      : "l"(rows), "l"(columns), "r"(u32{{add}}));
}}
}}
"""


def variant_header(variant: Variant) -> str:
    arguments = (
        f"gemm::Schedule::{SCHEDULES[variant.schedule]}",
        f"gemm::Summation::k{variant.summation.capitalize()}",
        f"gemm::Scales::k{variant.scales.capitalize()}",
        variant.tile_m,
        variant.tile_n,
        variant.warpgroups_down,
        variant.warpgroups_across,
        variant.mma_columns,
        variant.blocks_per_sm,
        int(variant.is_fused),
        int(variant.selects),
    )
    return f"#define VARIANT_NAME {variant.name}\nusing Config = gemm::Config<{', '.join(map(str, arguments))}>;\n"


def generated_headers(variant: Variant) -> dict[str, str]:
    return {"generated/mma.cuh": mma_header(variant), "generated/variant.cuh": variant_header(variant)}
