"""Settings -> Plan: every decision about a load, made without the base's weights. `planner` puts them together."""
