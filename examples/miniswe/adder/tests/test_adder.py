from adder import add


def test_adds():
    assert add(2, 3) == 5


def test_zero_changes_nothing():
    assert add(7, 0) == 7
