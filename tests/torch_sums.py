"""Sums of torch's tensors. `test_torch_sums` runs these in the environment that has torch."""

import re
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest
import torch
from torch import nn

from federation import ConfigError
from federation.testing import parties

WEIGHTS = 1, 2, 5
SECONDS = 60
TAGS = count()


@pytest.fixture(scope="module")
def connections():
    with parties("arbiter", "site", "site", "site") as opened:
        yield opened


@pytest.fixture(params=[True, False], ids=["masked", "plain"])
def masked(request):
    return request.param


@pytest.fixture
def add_up(connections, masked):
    """Returns the arbiter's `Aggregate`, and what each site's call returned or raised."""
    arbiter, *sites = connections

    def add_up(values, weights=WEIGHTS, at_least=None):
        tag, options = next(TAGS), {"masked": masked, "timeout": SECONDS}
        with ThreadPoolExecutor(len(sites)) as threads:
            calls = [
                threads.submit(site.contribute, value, "update", tag, arbiter.party, weight=weight, **options)
                for site, value, weight in zip(sites, values, weights, strict=True)
            ]
            result = arbiter.aggregate("update", tag, arbiter.parties(), at_least=at_least, **options)
        return result, [call.exception() or call.result() for call in calls]

    return add_up


def noise(seed, dtype=torch.float32):
    return torch.randn(4, 6, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def widened(tensor):
    return tensor.detach().to(torch.complex128 if tensor.is_complex() else torch.float64)


def assert_is_mean(mean, tensors, weights=WEIGHTS):
    """Within its dtype's rounding of the largest number."""
    assert (type(mean), mean.dtype, mean.requires_grad) == (torch.Tensor, tensors[0].dtype, False)
    expected = sum(weight * widened(each) for each, weight in zip(tensors, weights, strict=True)) / sum(weights)
    if mean.is_floating_point() or mean.is_complex():
        error = 2 * torch.finfo(mean.dtype).eps * max(widened(each).abs().max().item() for each in tensors)
    else:
        error = 0.5
    torch.testing.assert_close(widened(mean), expected, rtol=0, atol=error)


def trained_network(steps):
    torch.manual_seed(steps)
    network = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(27, 1))
    network.to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(network.parameters(), 0.01)
    for _ in range(steps):
        network(torch.randn(8, 2, 4, 4)).square().mean().backward()
        optimizer.step()
    return network


def tied_network(seed):
    torch.manual_seed(seed)
    network = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    network[1].weight = network[0].weight
    return network


def test_a_module_with_batch_norm_loads_the_mean(add_up):
    states = [trained_network(steps).state_dict() for steps in (1, 2, 5)]
    result, counted = add_up(states)
    assert (counted, result.weight, list(result.mean)) == ([True] * 3, 8, list(states[0]))
    (network := trained_network(0)).load_state_dict(result.mean)
    for key, loaded in network.state_dict().items():
        assert_is_mean(result.mean[key], [state[key] for state in states])
        assert loaded.equal(result.mean[key])
    assert (result.sum["1.num_batches_tracked"].item(), network[1].num_batches_tracked.item()) == (30, 4)


@pytest.mark.parametrize(
    "dtype",
    [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128],
    ids=str,
)
def test_the_mean_has_the_dtype_and_its_precision(add_up, dtype):
    states = [{"weight": noise(seed, dtype), "bias": 1e-3 * noise(seed, dtype)[:, 0]} for seed in range(3)]
    mean = add_up(states)[0].mean
    for key in "weight", "bias":
        assert_is_mean(mean[key], [state[key] for state in states])
    (layer := nn.Linear(6, 4, dtype=dtype)).load_state_dict(mean)
    assert layer.weight.equal(mean["weight"])


def test_a_sum_may_outgrow_float16(add_up):
    result, _ = add_up([torch.tensor([60_000], dtype=torch.float16)] * 3)
    assert (result.mean.dtype, result.mean.item()) == (torch.float16, 60_000)
    assert (result.sum.dtype, result.sum.item()) == (torch.float32, 480_000)


def test_booleans_are_counted_and_their_mean_is_the_majority(add_up):
    votes = torch.tensor([[True, True, False, False], [True, True, False, False], [True, False, True, False]])
    result, _ = add_up(list(votes))
    assert (result.sum.dtype, result.sum.tolist()) == (torch.int64, [8, 3, 5, 0])
    assert (result.mean.dtype, result.mean.tolist()) == (torch.bool, [True, False, True, False])


def test_sums_of_integers_are_exact(add_up):
    large = 2**59 + 1
    result, _ = add_up([[torch.tensor([large, -large]), torch.tensor([255], dtype=torch.uint8)]] * 3)
    assert [each.tolist() for each in result.sum] == [[8 * large, -8 * large], [8 * 255]]
    assert [each.tolist() for each in result.mean] == [[large, -large], [255]]
    assert [each.dtype for each in result.mean] == [torch.int64, torch.uint8]


def test_tied_weights_load_the_mean(add_up):
    """Each of their keys is rounded on its own, so the two means may differ in the last bit."""
    states = [tied_network(seed).state_dict() for seed in range(3)]
    mean = add_up(states)[0].mean
    (network := tied_network(3)).load_state_dict(mean)
    for each in mean["0.weight"], mean["1.weight"], network[0].weight.detach():
        assert_is_mean(each, [state["0.weight"] for state in states])


def test_parameters_are_summed_and_left_as_they_were(add_up):
    parameters = [nn.Parameter(noise(seed)) for seed in range(3)]
    mean = add_up([{"leaf": each, "computed": 2 * each} for each in parameters])[0].mean
    assert_is_mean(mean["leaf"], parameters)
    assert_is_mean(mean["computed"], [2 * each for each in parameters])
    assert all(each.requires_grad and each.equal(noise(seed)) for seed, each in enumerate(parameters))


def test_views_are_summed_by_what_they_show(add_up):
    def views(seed):
        real, imaginary = noise(seed), noise(seed, torch.complex64)
        strided = [real.T, real.bfloat16()[:, ::2], real[0].expand(3, 6), real[1, 1], imaginary.T, imaginary[1, 1]]
        return [*strided, imaginary.conj(), imaginary.conj().imag]

    values = [views(0), views(1), [each.clone(memory_format=torch.contiguous_format) for each in views(2)]]
    for mean, *tensors in zip(add_up(values)[0].mean, *values, strict=True):
        assert_is_mean(mean, tensors)


def test_each_leaf_keeps_its_library(add_up):
    mean = add_up([(torch.full([2], x), np.full(2, x, np.float32), torch.zeros(0, 3), x) for x in (8.0, 4.0, 0.0)])[
        0
    ].mean
    assert [type(each) for each in mean] == [torch.Tensor, np.ndarray, torch.Tensor, float]
    assert (mean[0].tolist(), mean[1].tolist(), mean[2].shape, mean[3]) == ([2, 2], [2, 2], (0, 3), 2)
    assert mean[1].dtype == np.float32


def test_a_weight_may_be_a_tensor(add_up):
    tensors = [noise(seed) for seed in range(3)]
    weights = torch.tensor(3), torch.tensor([0.5], dtype=torch.bfloat16), torch.tensor(2.25, requires_grad=True)
    result, _ = add_up(tensors, weights)
    assert result.weight == 5.75
    assert_is_mean(result.mean, tensors, (3, 0.5, 2.25))


def spoilt(number, dtype=torch.float32):
    tensor = noise(0, dtype)
    tensor[2, 3] = number
    return tensor


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize(
    ("make", "weight", "error", "complaint"),
    [
        (lambda: noise(0).to_sparse(), 1, TypeError, "['w'] is a tensor that is not dense"),
        (lambda: noise(0).to_sparse_csr(), 1, TypeError, "['w'] is a tensor that is not dense"),
        (lambda: noise(0).to("meta"), 1, TypeError, "['w'] is a tensor that is not dense"),
        (lambda: spoilt(torch.nan), 1, ConfigError, "['w'] holds NaN or infinity"),
        (lambda: spoilt(torch.nan, torch.bfloat16), 1, ConfigError, "['w'] holds NaN or infinity"),
        (lambda: spoilt(-torch.inf, torch.float16), 1, ConfigError, "['w'] holds NaN or infinity"),
        (lambda: spoilt(complex(0, torch.nan), torch.complex64), 1, ConfigError, "['w'] holds NaN or infinity"),
        (lambda: noise(0), torch.tensor(torch.nan), ConfigError, "the weight must be a number"),
        (lambda: noise(0), torch.ones(2), ConfigError, "the weight must be a number"),
    ],
    ids=["coo", "csr", "meta", "nan", "bfloat16 nan", "infinity", "complex nan", "nan weight", "two weights"],
)
def test_a_bad_value_raises_at_its_site(connections, masked, make, weight, error, complaint):
    arbiter, site, *_ = connections
    with pytest.raises(error, match=re.escape(complaint)):
        site.contribute({"w": make()}, "bad", next(TAGS), arbiter.party, weight=weight, masked=masked, timeout=SECONDS)


def test_the_rest_are_summed_without_a_site_that_has_nan(add_up):
    result, (raised, *counted) = add_up([spoilt(torch.nan), noise(1), noise(2)], at_least=2)
    assert isinstance(raised, ConfigError)
    assert (counted, list(map(str, result.parties))) == ([True, True], ["site:2", "site:3"])
    assert_is_mean(result.mean, [noise(1), noise(2)], WEIGHTS[1:])
