"""Finds each query's nearest vectors by cosine similarity in FP8, and reports recall and speed beside float32.

The FP8 index stays on a Hopper GPU if there is one, and only the queries and their best matches travel. Otherwise it
runs on the CPU, where FP8 saves memory but not time. The float32 search always runs in NumPy.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import fp8mm

Array = NDArray[Any]
TOPICS = 100
SHORTLIST_FACTOR = 4


def clustered_vectors(count: int, width: int) -> Array:
    """Like real embeddings, these lie around topics, so that each vector has many close rivals."""
    rng = np.random.default_rng(0)
    topics = rng.standard_normal((TOPICS, width), np.float32)
    vectors: Array = rng.standard_normal((count, width), np.float32)
    vectors += topics[rng.integers(TOPICS, size=count)]
    return vectors


def best(scores: Array, count: int) -> Array:
    """Returns the columns of each row's highest scores, in no order."""
    return np.argpartition(scores, -count, axis=1)[:, -count:]


def recall(found: Array, truth: Array) -> float:
    return float((found[:, :, None] == truth[:, None, :]).any(axis=1).mean())


def milliseconds(function: Callable[[], object]) -> float:
    times = []
    for _ in range(7):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vectors", type=Path, help="a .npy file of floats [count, width] (default: random clusters)")
    parser.add_argument("--count", type=int, default=100_000, help="random vectors to index (default: %(default)s)")
    parser.add_argument("--width", type=int, default=768, help="their width (default: %(default)s)")
    parser.add_argument("--queries", type=int, default=64, help="vectors held out as queries (default: %(default)s)")
    parser.add_argument("--top", type=int, default=10, help="neighbours to find (default: %(default)s)")
    arguments = parser.parse_args()
    top, shortlisted = arguments.top, arguments.top * SHORTLIST_FACTOR
    if min(arguments.count, arguments.width, arguments.queries, top) < 1:
        parser.error("--count, --width, --queries and --top must be at least 1")
    if arguments.vectors:
        vectors = np.load(arguments.vectors).astype(np.float32)
    else:
        vectors = clustered_vectors(arguments.queries + arguments.count, arguments.width)
    if vectors.ndim != 2 or len(vectors) < arguments.queries + shortlisted:
        parser.error(f"the vectors have shape {vectors.shape}; {arguments.queries + shortlisted} rows are needed")
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.finfo(np.float32).tiny)
    queries, corpus = vectors[: arguments.queries], vectors[arguments.queries :]

    index: fp8mm.Quantized[Any] = fp8mm.quantize(corpus)
    if fp8mm.is_available():
        index = fp8mm.to_device(index)  # It is uploaded once, and each search uploads only the queries.

    def search(count: int) -> Array:
        _scores, places = fp8mm.matmul_topk(queries, index.T, count)
        return np.asarray(places)

    def search_in_float32() -> Array:
        return best(queries @ corpus.T, top)

    # FP8 swaps only near ties, so rescoring a short list in float32 recovers what it missed.
    shortlist = search(shortlisted)
    rescored = np.einsum("qw,qsw->qs", queries, corpus[shortlist])
    reranked = np.take_along_axis(shortlist, best(rescored, top), axis=1)

    truth = search_in_float32()
    device = fp8mm.explain(queries, index.T).device
    print(f"{len(queries)} queries against {len(corpus)} vectors of width {corpus.shape[1]}")
    print(f"float32 on cpu: {corpus.nbytes / 1e6:.0f} MB, searched in {milliseconds(search_in_float32):.2f} ms")
    print(f"FP8 on {device}: {index.nbytes / 1e6:.0f} MB, searched in {milliseconds(lambda: search(top)):.2f} ms")
    print(f"recall@{top}: {recall(search(top), truth):.3f}")
    print(f"recall@{top} after rescoring the best {shortlisted}: {recall(reranked, truth):.3f}")


if __name__ == "__main__":
    main()
