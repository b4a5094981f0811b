"""Rulloni's auto-logistic model of binary images: counts, estimators, distances and sampling."""
