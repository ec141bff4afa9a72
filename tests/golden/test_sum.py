"""What `make_sum` leaves: a masked total, each site's shares, and the last messages of the sum."""

import numpy as np

from tests.golden import each_sample
from tests.golden.make_sum import ARBITER, SITES, contribute, join
from tests.jobs import in_background


@each_sample("sum")
def test_the_sum_is_finished_with_the_values_that_were_uploaded(sample):
    with join(sample, ARBITER) as arbiter, join(sample, SITES[0]) as first, join(sample, SITES[1]) as second:
        calls = [in_background(contribute, site, 99) for site in (first, second)]
        result = arbiter.aggregate("update", 0, SITES)
        assert [call.result(60) for call in calls] == [True, True]
    np.testing.assert_allclose(result.mean["floats"], [2.5, -5], rtol=1e-7)
    assert (result.sum["integers"].tolist(), result.sum["loss"], result.weight) == ([30, 40], 5, 4)
