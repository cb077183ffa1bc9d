"""The `Service`: checks requests, keeps each model's in order, and shares the device between them."""
