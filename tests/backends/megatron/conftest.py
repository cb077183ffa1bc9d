"""The device of a group of workers that several tests share."""

import pytest


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def group_device(request):
    return request.param
