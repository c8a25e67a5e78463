"""Exact budgets for LLM products, shared by replicas through Redis."""
