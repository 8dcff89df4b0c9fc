"""The planner, and the costly parts of plans: their making, their sharing, and the bound on what is kept."""
