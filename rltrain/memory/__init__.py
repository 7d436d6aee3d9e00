"""The estimate of a run's memory, and the plan that makes it fit. docs/memory.md describes both."""
