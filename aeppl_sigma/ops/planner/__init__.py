"""Sizes and scopes in, a schedule and its cost out. The planner never sees a table."""

from aeppl_sigma.ops.planner.schedule import Schedule, plan

__all__ = ["Schedule", "plan"]
