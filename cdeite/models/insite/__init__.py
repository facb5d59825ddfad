"""INSITE: sparse differential equations, found for a cohort and refined for each patient."""
