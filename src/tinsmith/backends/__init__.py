"""The code that touches a model framework. Each subpackage implements `Backend`, `Sampler` or both."""
