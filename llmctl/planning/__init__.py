"""Turns Settings into a Plan: every decision about a load, made before the base's weights are loaded.

Start reading at `planner._decide`, which calls the other modules in order.
"""
