"""Scoring of one asset: from a model, a state and an event to scores and alerts. The entry point is `step.run_step`."""
