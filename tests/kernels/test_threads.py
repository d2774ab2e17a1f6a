"""Whose threads the kernels run on, and what a fork does to them."""

import sys

import pytest
from support.kernel_sets import needs_kernels
from support.processes import run_python

pytestmark = needs_kernels

PRODUCT = """
import numpy as np, psutil, roberta_kernels
from roberta_kernels.layers import Linear

square = np.random.default_rng(0).normal(size=(256, 256)).astype(np.float32)
def product(threads=3):
    Linear(roberta_kernels.load(), square).apply(threads, square, out := np.empty_like(square))
    return out.tobytes()
count_threads = psutil.Process().num_threads
"""


def test_its_own_threads_are_kept_and_give_way_to_torchs(tmp_path):
    code = """
expected, before = product(1), count_threads()
assert all(product() == expected for _ in range(200)) and count_threads() == before + 2
import torch
torch.set_num_threads(4), torch.ones(999, 999).sum()
before = count_threads()
assert product(4) == expected and count_threads() == before
"""
    run_python(PRODUCT + code, cwd=tmp_path, env={"OPENBLAS_NUM_THREADS": "1"})


def test_many_callers_and_far_more_threads_than_cores_give_the_same_bits(tmp_path):
    code = """
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor(5) as pool:
    assert set(pool.map(product, [1, 2, 7, 16, 40] * 20)) == {product(1)}
"""
    run_python(PRODUCT + code, cwd=tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="only there does Python fork")
def test_a_fork_after_use_does_not_hang_without_torch_or_with_it(tmp_path):
    code = """
import multiprocessing, re
def check_forks(function):
    expected = function(3)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map_async(function, [3] * 4).get(60) == [expected] * 4
    assert function(3) == expected
check_forks(product)

import torch
from modeling_roberta_repro import RobertaReproConfig, RobertaReproModel
torch.set_num_threads(2)
config = RobertaReproConfig(vocab_size=9, hidden_size=64, num_attention_heads=1, num_hidden_layers=1)
model, ids = RobertaReproModel(config).freeze_for_inference(), torch.full((2, 40), 5)
def total(_):
    return model(ids)[0].abs().sum().item()
check_forks(total)
runtimes = set(re.findall(r"\\S*lib[gi]?omp\\S*", open("/proc/self/maps").read()))
# Transformers 5.17 imports scikit-learn, which brings its own.
print(sum("scikit_learn" not in path for path in runtimes))
"""
    assert run_python(PRODUCT + code, cwd=tmp_path).stdout == "1\n"
