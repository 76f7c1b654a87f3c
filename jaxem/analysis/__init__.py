"""Analyses of fitted models. Each function takes one fit or a batch of fits."""
