from parity import is_even


def test_four_is_even():
    assert is_even(4)


def test_seven_is_not():
    assert not is_even(7)
