"""Settings -> Plan: every decision about a load, made without the base's weights."""

from llmctl.planning.planner import fetch, plan, plan_adapter

__all__ = ["fetch", "plan", "plan_adapter"]
