"""The machinery under the public modules. Nothing here is public."""
