"""Turns, readings and operator calls, written once, with a blocking and an asyncio face."""
