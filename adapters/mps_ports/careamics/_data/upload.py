"""Wrap Lightning's hook that uploads a batch, without a warning for the user."""

from ..._core.wrapping import Method


def hide_upload_override(methods: dict[str, Method]) -> dict[str, Method]:
    """Make the ``transfer_batch_to_device`` among these wrapped methods look like upstream's, and return them.

    Lightning always calls this hook, but warns the user that they have overridden it unless ``__wrapped__`` leads back
    to its own.
    """
    transfer = vars(methods["transfer_batch_to_device"])
    transfer["__wrapped__"] = transfer["_upstream"]
    return methods
