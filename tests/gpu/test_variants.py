"""Runs every compiled GEMM variant, in every kind of cluster, against the bit-exact reference."""

import dataclasses
import functools

import numpy as np
import pytest
from support.products import BFLOAT16, FLOAT8, powers_of_two

import fp8mm
from fp8mm._measure import tuning

pytestmark = pytest.mark.gpu


def for_variants(*, fused=False, selects=False):
    chosen = [each for each in tuning.VARIANTS if (each["is_fused"], each["selects"]) == (fused, selects)]
    assert chosen
    return pytest.mark.parametrize("variant", chosen, ids=lambda variant: variant["name"])


every_variant, every_fused_variant = for_variants(), for_variants(fused=True)

# Ragged against every tile, with several tiles along either side.
M, N, K = 531, 600, 5 * 128 + 48
OFFSETS = [0, 1, 1, 18, 275, 275, 500]


@dataclasses.dataclass(frozen=True)
class Operands:
    formats: tuple
    scales: str
    m: int = M
    n: int = N
    k: int = K
    integers: bool = False  # They are small enough that every order of summation is exact.
    groups: int = 0
    grouping: str = "batched"
    offsets: tuple = tuple(OFFSETS)
    is_m_major: bool = False  # This is the layout of scale_a.

    @functools.cache  # noqa: B019
    def host(self):
        rng = np.random.default_rng(0)
        draw = (lambda size: rng.integers(-3, 4, size)) if self.integers else (lambda size: rng.normal(0, 4, size))
        scale = functools.partial(powers_of_two, rng) if self.integers else functools.partial(rng.uniform, -1, 1)
        stack = (self.groups,) if self.groups else ()
        per_a, per_b = (() if self.grouping == cut else stack for cut in ("along_m", "along_n"))
        a_stack, b_stack = ((), ()) if self.grouping == "along_k" else (per_a, per_b)
        blocks = () if self.scales == "rowwise" else (-(-self.k // 128),)
        columns = -(-self.n // 128) if self.scales == "blockwise" else self.n
        arguments = {
            "a": draw((*a_stack, self.m, self.k)).astype(FLOAT8[self.formats[0]]),
            "b": draw((*b_stack, self.n, self.k)).astype(FLOAT8[self.formats[1]]).swapaxes(-1, -2),
            "scale_a": scale((*per_a, self.m, *blocks)).astype(np.float32),
            "scale_b": scale((*per_b, *blocks, columns)).astype(BFLOAT16),
            "bias": rng.normal(0, 20, (*per_b, self.n)).astype(np.float16),
        }
        return arguments | ({} if self.grouping == "batched" else {"offsets": np.array(self.offsets, np.int32)})

    @property
    def function(self):
        return fp8mm.matmul if self.grouping == "batched" else fp8mm.grouped_matmul

    @property
    def planned_sizes(self):
        """The planner sees a mean group along N and K. Along K it allows for the most padding."""
        n = -(-self.n // self.groups) if self.grouping == "along_n" else self.n
        k = (self.k + 127 * self.groups) // 128 * 128 // self.groups if self.grouping == "along_k" else self.k
        return self.m, n, k

    @functools.cache  # noqa: B019
    def device(self):
        arrays = {name: fp8mm.to_device(array) for name, array in self.host().items()}
        if self.is_m_major:
            arrays["scale_a"] = fp8mm.to_device(np.ascontiguousarray(self.host()["scale_a"].T)).T
        return arrays

    def residual(self, dtype, gated=False):
        stack = (self.groups,) if self.groups and self.grouping in ("batched", "along_k") else ()
        shape = (*stack, self.m, self.n >> gated)
        return np.random.default_rng(1).normal(0, 20, shape).astype(dtype)

    @functools.cache  # noqa: B019
    def expected(self, accumulation, has_bias, residual_dtype, **options):
        arguments = self.host() | options | ({} if has_bias else {"bias": None})
        if residual_dtype:
            arguments["residual"] = self.residual(residual_dtype, options.get("gated", False))
        if self.integers:
            return self.function(**arguments, device="cpu")
        return fp8mm.reference.matmul(**arguments, accumulation=accumulation)


class Product:
    """One call, which can be run as any of a variant's candidates."""

    def __init__(self, variant, *sizes, has_bias=True, residual_dtype=None, options=None, **fields):
        self.variant, self.has_bias, self.residual_dtype = variant, has_bias, residual_dtype
        self.operands = Operands((variant["a_format"], variant["b_format"]), variant["scales"], *sizes, **fields)
        self.options = {"out_dtype": "bfloat16"} | (options or {})
        self.accumulation = "fast" if variant["summation"] == "fast" else "accurate"

    def candidates(self):
        operands = self.operands
        found = tuning.candidates(
            *operands.planned_sizes,
            groups=operands.groups or 1,
            grouping=operands.grouping,
            formats=operands.formats,
            scales=operands.scales,
            is_fused=self.variant["is_fused"],
            accumulation=self.accumulation,
            has_residual=bool(self.residual_dtype),
            **{name: value for name, value in self.options.items() if name != "out_scale"},
        )
        found = [candidate for candidate in found if candidate.variant == self.variant]
        assert found
        return found

    def unsplit(self):
        return [each for each in self.candidates() if each.choice["split_k"] * each.choice["k_slices"] == 1]

    def check(self, candidate):
        expected = self.operands.expected(self.accumulation, self.has_bias, self.residual_dtype, **self.options)
        out = fp8mm.to_device(np.full_like(expected, np.nan))
        arguments = self.operands.device() | {"out": out, "accumulation": self.accumulation} | self.options
        if not self.has_bias:
            del arguments["bias"]
        if self.residual_dtype:
            residual = self.operands.residual(self.residual_dtype, self.options.get("gated", False))
            arguments["residual"] = fp8mm.to_device(residual)
        with tuning.running(candidate):
            plan = fp8mm.explain(**arguments)
            assert (plan.kernel, plan.stages) == (self.variant["name"], candidate.choice["stages"])
            self.operands.function(**arguments)
        wrong = np.argwhere(out.numpy().astype(np.float32) != expected.astype(np.float32))
        assert not len(wrong), f"{candidate} {self.options}: {len(wrong)} wrong, from {wrong[0]} to {wrong[-1]}"

    def check_with_many_tiles_a_block(self):
        self.check(with_few_clusters(self.unsplit()[0]))


def with_few_clusters(candidate):
    """Each block then takes many tiles, so its barriers wrap around."""
    clusters = min(candidate.choice["clusters"], 2)
    return dataclasses.replace(candidate, choice=candidate.choice | {"clusters": clusters})


@every_variant
def test_equals_the_reference_in_every_output_type(variant):
    for out_dtype in ("bfloat16", "float16", "float32", "e4m3", "e5m2"):
        options = {"out_dtype": out_dtype} | ({"out_scale": 3.0} if out_dtype.startswith("e") else {})
        product = Product(variant, M, N + 8, options=options)
        for candidate in {each.choice["stages"]: each for each in product.unsplit()}.values():
            product.check(candidate)
    Product(variant, has_bias=False).check_with_many_tiles_a_block()
    Product(variant, options={"activation": "relu"}).check_with_many_tiles_a_block()


@every_variant
def test_equals_the_reference_in_every_multicast_cluster(variant):
    product, bare = Product(variant), Product(variant, has_bias=False)
    for candidate in product.unsplit():
        product.check(candidate)
        bare.check(with_few_clusters(candidate))


@every_variant
def test_gates_and_adds_a_residual_in_every_cluster(variant):
    # A blockwise variant needs the second half to start at half a block. Elsewhere, 300 is padded to whole runs.
    half = 320 if variant["scales"] == "blockwise" else 300
    gating = {"gated": True, "activation": "relu"}
    product = Product(variant, M, 2 * half, integers=True, options=gating)
    for candidate in {each.cluster[:2]: each for each in product.candidates()}.values():
        product.check(candidate)
    for out_dtype, residual_dtype in ("float32", np.float32), ("float16", None), ("e5m2", np.float16):
        options = gating | {"out_dtype": out_dtype} | ({"out_scale": 64.0} if out_dtype == "e5m2" else {})
        Product(variant, M, 640, residual_dtype=residual_dtype, options=options).check_with_many_tiles_a_block()
    for m, residual_dtype in (M, BFLOAT16), (M // 2, np.float32):
        Product(variant, m, residual_dtype=residual_dtype).check_with_many_tiles_a_block()


@every_variant
def test_is_exact_with_an_odd_n_and_any_split_of_k(variant):
    for n in (variant["tile_n"] * 2 - 8, variant["tile_n"] + 1):
        for has_bias in (True, False):
            product = Product(variant, variant["tile_m"] * 2 - 3, n, 11 * 128 + 16, integers=True, has_bias=has_bias)
            for candidate in product.candidates():
                product.check(candidate)


@every_variant
def test_is_exact_with_k_in_slices(variant):
    for n, residual_dtype, options in (136, None, {}), (201, BFLOAT16, {"activation": "relu", "out_dtype": "float32"}):
        product = Product(variant, 261, n, 16384 + 144, integers=True, residual_dtype=residual_dtype, options=options)
        sliced = [each for each in product.candidates() if each.choice["k_slices"] > 1]
        assert sliced or variant["tile_m"] < 32  # The smallest tiles fill the GPU as they are.
        for candidate in sliced[:: max(1, len(sliced) // 4)]:
            product.check(candidate)


@every_variant
def test_is_exact_with_k_around_the_stage_count(variant):
    stages = Product(variant).unsplit()[0].choice["stages"]
    shortest = (0, 16) if variant["scales"] == "rowwise" else (144,)  # One block's scales would read as rowwise ones.
    for k in (*shortest, 128 * (stages - 1), 128 * stages, 128 * stages + 16, 128 * (2 * stages + 1)):
        Product(variant, k=k, integers=True).check_with_many_tiles_a_block()


@every_variant
@pytest.mark.parametrize("grouping", ["batched", "along_m"])
def test_is_exact_with_groups(variant, grouping):
    m = M if grouping == "along_m" else variant["tile_m"] + 5
    fields = {"k": 272, "integers": True, "groups": len(OFFSETS), "grouping": grouping}
    product = Product(variant, m, 264, **fields)
    for candidate in product.candidates():
        product.check(candidate)
    Product(variant, m, 264, has_bias=False, **fields).check_with_many_tiles_a_block()
    Product(variant, m, 264, options={"out_dtype": "float32"}, **fields).check_with_many_tiles_a_block()
    for residual_dtype, gated in (BFLOAT16, True), (None, True), (BFLOAT16, False), (None, False):
        options = {"gated": gated, "activation": None if residual_dtype else "relu"}
        product = Product(variant, m, 384, residual_dtype=residual_dtype, options=options, **fields)
        product.check_with_many_tiles_a_block()


@pytest.mark.parametrize(
    ("variant", "grouping"),
    [
        pytest.param(variant, grouping, id=f"{variant['name']}-{grouping}")
        for grouping, scales in (("along_n", ("rowwise", "columnwise")), ("along_k", ("rowwise",)))
        for variant in every_variant.args[1]
        if variant["scales"] in scales
    ],
)
def test_is_exact_with_groups_along_n_and_k(variant, grouping):
    offsets = (0, 1, 1, 18, 275, 275, 2700)
    sizes = (M, 2703, 272) if grouping == "along_n" else (M, 264, 2703)
    fields = {"integers": True, "groups": len(offsets), "grouping": grouping, "offsets": offsets}
    product = Product(variant, *sizes, **fields)
    for candidate in product.candidates():
        product.check(candidate)
    Product(variant, *sizes, has_bias=False, **fields).check_with_many_tiles_a_block()
    options = {"out_dtype": "float32"}
    Product(variant, *sizes, residual_dtype=BFLOAT16, options=options, **fields).check_with_many_tiles_a_block()


@every_variant
def test_is_exact_on_groups_of_every_count_of_row_blocks(variant):
    """Short tiles load and multiply fewer rows. K spans several chunks of block scales, and wraps the stages."""
    offsets = tuple(np.cumsum([8, 9, 24, 25, 48, 49, 64, 65, 96, 97, 128, 129, 192, 193, 257, 385, 577]).tolist())
    fields = {"k": 17 * 128 + 16, "integers": True, "groups": len(offsets), "grouping": "along_m", "offsets": offsets}
    product, bare = (Product(variant, offsets[-1] + 3, 520, has_bias=each, **fields) for each in (True, False))
    for candidate in product.unsplit():
        product.check(candidate)
        bare.check(with_few_clusters(candidate))


@every_variant
def test_equals_the_reference_at_every_alignment_of_the_rows(variant):
    for n in (3, variant["tile_n"] + 7, 2 * variant["tile_n"] - 4):
        sizes = variant["tile_m"] + 9, n, 144
        Product(variant, *sizes, options={"out_dtype": "float16"}).check_with_many_tiles_a_block()
        Product(variant, *sizes, residual_dtype=np.float16).check_with_many_tiles_a_block()


@pytest.mark.parametrize(
    "variant", [each for each in every_variant.args[1] if each["scales"] != "rowwise"], ids=lambda each: each["name"]
)
def test_is_exact_with_block_scales_that_run_along_m(variant):
    """They come by bulk copies where a tile's are whole 16-byte chunks."""
    fields = {"k": 21 * 128 + 16, "integers": True, "is_m_major": True}
    for m in M, M + 1:
        Product(variant, m, **fields).check_with_many_tiles_a_block()
    offsets = (8, 140, 141, 400)
    Product(variant, 600, groups=4, grouping="along_m", offsets=offsets, **fields).check_with_many_tiles_a_block()


@every_variant
def test_is_exact_with_few_rows_in_groups_and_any_split_of_k(variant):
    fields = {"k": 9 * 128 + 16, "integers": True, "groups": 4, "grouping": "along_m", "offsets": (0, 1, 1, 9)}
    options = {"gated": True, "activation": "relu"}
    product = Product(variant, variant["tile_m"] + 3, 256, options=options, **fields)
    candidates = product.candidates()
    assert any(each.choice["split_k"] > 1 for each in candidates) == (variant["schedule"] == "skinny")
    for candidate in candidates:
        product.check(candidate)


@pytest.mark.parametrize(
    "variant", [each for each in every_variant.args[1] if each["schedule"] == "skinny"], ids=lambda each: each["name"]
)
def test_is_exact_with_tiles_that_are_narrower_than_the_variant(variant):
    """They start anywhere in a block of scales, and must leave their neighbours' columns alone."""
    m, n, fields = variant["tile_m"] + 3, variant["tile_n"] * 42 // 128 * 128, {"k": 400, "integers": True}
    groups = {"groups": 2, "grouping": "along_m", "offsets": (2, m)}
    for product in (
        Product(variant, m, n + 8, **fields),
        Product(variant, m, n + 3, **fields),
        Product(variant, m, n, residual_dtype=BFLOAT16, **fields),
        Product(variant, m, n, options={"gated": True, "activation": "relu"}, **fields),
        Product(variant, m, n // 2, **fields, **groups),
    ):
        narrower = [each for each in product.candidates() if each.choice["tile_columns"] < variant["tile_n"]]
        assert narrower
        for candidate in narrower:
            product.check(candidate)


@for_variants(selects=True)
@pytest.mark.parametrize("hides_from_samples", [False, True])
def test_selects_the_best_in_every_cluster(variant, hides_from_samples):
    """Where the sampled columns have the lowest scores, the others overflow the shortlists."""
    formats, m, n, k = (variant["a_format"], variant["b_format"]), 300, 20_011, 272
    arguments = Operands(formats, variant["scales"], m, n, k, integers=True).host()
    if hides_from_samples:
        is_sampled = np.arange(n) % (16 if variant["scales"] == "blockwise" else 17) == 0
        arguments = arguments | {"bias": np.where(is_sampled, -1e9, np.arange(n)).astype(np.float32)}
    found = tuning.candidates(
        m, n, k, formats=formats, scales=variant["scales"], accumulation="invariant", out_dtype="float32", selects=True
    )
    candidates = [each for each in found if each.variant == variant]
    assert candidates
    expected = fp8mm.matmul_topk(**arguments, k=20, device="cpu")
    for candidate in [*candidates, with_few_clusters(candidates[0])][:: 1 + 2 * hides_from_samples]:
        for best in 1, 3 if hides_from_samples else 20:
            with tuning.running(candidate):
                results = fp8mm.matmul_topk(**arguments, k=best, device="cuda")
            for result, right in zip(results, expected, strict=True):
                np.testing.assert_array_equal(result, right[:, :best], str(candidate))


def fused_results(variant, x, weight, **options):
    """Yields (candidate, result) for every launch of the variant, and for one whose blocks each take many tiles."""
    product = Product(variant, len(x), *weight.shape, options={"out_dtype": x.dtype.name})
    arrays = fp8mm.to_device(x), fp8mm.to_device(weight)
    for candidate in [*product.candidates(), with_few_clusters(product.unsplit()[0])]:
        with tuning.running(candidate):
            yield candidate, fp8mm.linear(*arrays, 0.5, **options).numpy()


@every_fused_variant
@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16, np.float32])
@pytest.mark.parametrize("options", [{}, {"amax_limit": 2.0}, {"input_scale": 0.004}], ids=str)
def test_fused_quantization_equals_the_reference(variant, dtype, options):
    rng = np.random.default_rng(0)
    for k in 16, 1024, 1168, 8176:
        x = rng.normal(0, 3, (1, k)).astype(dtype)
        weight = rng.normal(0, 4, (N, k)).astype(FLOAT8["e4m3"])
        expected = fp8mm.linear(x, weight, 0.5, accumulation="invariant", device="cpu", **options)
        for candidate, result in fused_results(variant, x, weight, **options):
            if candidate.choice["split_k"] == 1:
                assert result.tobytes() == expected.tobytes(), (candidate, k)


@every_fused_variant
@pytest.mark.parametrize("peak", [3.5, np.inf])
def test_fused_quantization_is_exact_with_any_split_of_k(variant, peak):
    rng = np.random.default_rng(0)
    x = rng.integers(-3, 4, (1, 11 * 128 + 16)).astype(np.float32)
    x[0, -1] = peak
    weight = rng.integers(-3, 4, (N, x.shape[1])).astype(FLOAT8["e4m3"])
    expected = np.where(np.isinf(x), np.nan, x) @ weight.astype(np.float32).T * 0.5
    for candidate, result in fused_results(variant, x, weight):
        np.testing.assert_array_equal(result, expected, str(candidate))
