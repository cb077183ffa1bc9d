"""The file formats of models and adapters, and the layout of a model's trainable tensors."""
