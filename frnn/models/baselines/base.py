from frnn.models.baseline import Example, Task  # noqa: F401
