from greeter import greet


def test_says_hello():
    assert greet("Ada") == "Hello, Ada!"
