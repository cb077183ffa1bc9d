"""The code that runs models. Each subpackage implements `Backend`, `Sampler` or both."""
