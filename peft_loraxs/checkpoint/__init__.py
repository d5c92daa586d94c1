"""An adapter on its way into or out of a model: saving, the one validator of a load, and undoing a failed change."""
