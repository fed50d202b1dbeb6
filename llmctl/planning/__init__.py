"""Settings -> Plan: every decision about a load, made without the base's weights."""

from llmctl.planning.planner import again, fetch, fetch_weights, plan, plan_adapter

__all__ = ["again", "fetch", "fetch_weights", "plan", "plan_adapter"]
