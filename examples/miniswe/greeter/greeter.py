def greet(name):
    return f"Goodbye, {name}!"
