from stats import largest


def test_finds_the_largest():
    assert largest([3, 9, 4]) == 9


def test_one_number():
    assert largest([5]) == 5
